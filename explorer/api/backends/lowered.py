"""The module that `to_backend` returns."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch

from explorer.api.backends.failures import HANDLE_MARK, reported
from explorer.api.backends.method import Method
from explorer.api.backends.nodes import MethodGraph, MethodNode
from explorer.api.computation import Computation
from explorer.errors import ExplorerError
from explorer.graph import LinkedText, Source
from explorer.graph.text import printable
from explorer.recording.tracing.python_op import python_op

Blob = str | bytes
_BYTES_PER_LINE = 16


class LoweredModule(torch.nn.Module):
    """A module whose methods run a backend's blobs. A trace records each call as one Python op."""

    def __init__(
        self,
        backend: str,
        execute: Callable[..., Any],
        methods: Mapping[str, Method],
        blobs: Mapping[str, Blob],
        nodes: Sequence[MethodNode],
    ) -> None:
        super().__init__()
        self._backend, self._execute, self._nodes = backend, execute, tuple(nodes)
        self._methods, self._blobs = dict(methods), dict(blobs)
        self._computations = {name: Computation(m.recording) for name, m in methods.items()}
        for name in methods:
            setattr(self, name, functools.partial(self._call, name))

    @property
    def backend(self) -> str:
        return self._backend

    @property
    def blobs(self) -> Mapping[str, Blob]:
        return MappingProxyType(self._blobs)

    @property
    def graphs(self) -> Mapping[str, MethodGraph]:
        """The graph that the backend was given for each method."""
        return {name: method.graph for name, method in self._methods.items()}

    @property
    def computations(self) -> Mapping[str, Computation]:
        return MappingProxyType(self._computations)

    @property
    def debug_handles(self) -> Mapping[int, Source]:
        return {handle: node.source for handle, node in enumerate(self._nodes)}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise ExplorerError(
            f"forward was not lowered. The methods are: {', '.join(self._methods)}."
        )

    def extra_repr(self) -> str:
        return f"{self._backend}: {', '.join(self._methods)}"

    def __deepcopy__(self, memo: dict[int, Any]) -> LoweredModule:
        return self  # it has no state that could change

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        method = self._methods[name]
        tensors, sizes = method.recording.signature.match(args, kwargs)
        targets = method.recording.targets(args, kwargs)

        def execute(inputs: list[torch.Tensor]) -> Any:
            with reported(f"{self._backend} failed to run {name}", self._nodes):
                return self._execute(self._blobs[name], inputs)

        def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
            """Runs the blob on its inputs alone, since a traced program calls this again."""
            found = method.sizes_of(inputs)
            outputs = method.outputs(execute, inputs, found)
            sizes.update(found | sizes)
            return outputs

        run.__name__ = self._backend
        with torch.no_grad():
            return method.finish(tensors, python_op(run)(*tensors), sizes, targets)

    def blob_text(self, name: str) -> LinkedText:
        blob, origins, linked = self._blobs[name], self._methods[name].origins, LinkedText()
        text = blob if isinstance(blob, str) else blob.decode(errors="replace")
        if isinstance(blob, bytes) and (
            "\ufffd" in text or not "".join(text.split()).isprintable()
        ):
            starts = range(0, len(blob), _BYTES_PER_LINE)
            linked.add(*(f"{i:06x}  {blob[i : i + _BYTES_PER_LINE].hex(' ')}" for i in starts))
            return linked
        by_mark = {str(h): origins[node] for h, node in enumerate(self._nodes) if node in origins}
        if "\n" not in text.strip():
            text = re.sub(rf"({HANDLE_MARK.pattern}[,;])", r"\1\n", text)
        for line in text.splitlines():
            marks = HANDLE_MARK.findall(line)[:1]
            linked.add(printable(line), handles=(by_mark[x] for x in marks if x in by_mark))
        return linked
