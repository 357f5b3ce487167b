"""A recorded graph, before any device is chosen."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from explorer.errors import ExplorerError
from explorer.graph import Dim, Graph, Value
from explorer.graph.names import closest, dotted
from explorer.graph.text import graph_text, printable
from explorer.lowering import printer
from explorer.recording.tracing.trace import Recording, record

if TYPE_CHECKING:
    from explorer.api.program import Program
    from explorer.drawing import Figure
    from explorer.execution.plan import Plan
    from explorer.runtime.devices import Device


@dataclass(frozen=True)
class Parameter:
    """An input of the graph: an argument, a weight, a buffer or a constant."""

    name: str
    shape: tuple[Dim, ...]
    dtype: torch.dtype


def trace(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Computation:
    """Records `model(*args, **kwargs)`, leaving it, the inputs and the random state as they are."""
    return Computation(record(model, args, kwargs))


class Computation:
    """One graph, with its guards, random draws and writes."""

    def __init__(
        self,
        recording: Recording,
        plan: Plan | None = None,
        in_mark_step: bool = False,
        on_rename: Callable[[Value, str], None] | None = None,
    ) -> None:
        """A step of the lazy device has the `plan` that ran it."""
        self._recording, self._plan, self._in_mark_step = recording, plan, in_mark_step
        self._on_rename = on_rename
        self._names = dict(recording.graph.names)

    @property
    def _graph(self) -> Graph:
        """With today's names, and with tiers if a device has run it."""
        graph = replace(self._recording.graph, names=dict(self._names))
        return self._plan.with_tiers(graph) if self._plan else graph

    @property
    def parameters(self) -> list[Parameter]:
        return [Parameter(self._names[x], *x.type) for x in self._recording.graph.inputs]

    def set_parameter_name(self, old: str, new: str) -> None:
        """Renames an input in every view. Names are for display, so nothing is recompiled."""
        by_name = {name: value for value, name in self._names.items()}
        if old not in by_name:
            raise ExplorerError(f"No parameter is named {old!r}. {closest(old, by_name)}")
        require_name(new)
        if new != old and new in by_name:
            raise ExplorerError(f"Another parameter is already named {new!r}. Choose another name.")
        self._names[by_name[old]] = new
        if self._on_rename:
            self._on_rename(by_name[old], new)

    def to_string(self) -> str:
        """The ops as recorded, in MLIR's torch dialect."""
        return printer.for_reading(self._graph).text

    def debug_string(self) -> str:
        return debug_string(self._graph, self._recording.writes, self._in_mark_step)

    def draw(self, **options: Any) -> Figure:
        """A picture of the graph, which shows itself in a notebook and has `save(path)`.

        fit: "slide", "column", "page" or (width, height) in points, with `min_font`
        depth, expand, collapse, focus, fold, plumbing: how much is shown
        overlay: "flops", "memory", "phase", a diff, or values by module path; a Program
            also takes "fusion", "tier", a profile or a verification
        theme: "light", "dark", "print" or "projector"
        direction ("down" or "right"), wrap, highlight, title
        """
        return self._draw(self._graph, **options)

    def _draw(
        self, graph: Graph, dispatches: Callable[[], Iterable[Any]] | None = None, /, **options: Any
    ) -> Figure:
        """`graph` is this computation's, perhaps with a program's tiers."""
        from explorer.drawing import AnnotatedGraph, draw

        recording = self._recording
        renamed = frozenset(
            x for x, name in self._names.items() if name != recording.graph.names[x]
        )
        names = {} if self._plan else _output_names(recording)  # a step returns no structure
        subject = AnnotatedGraph(graph, names, recording.writes, renamed)
        return draw(subject, dispatches, **options)

    def compile(
        self,
        device: str | Device | None = None,
        *,
        optimize: bool = True,
        strict: bool = False,
        kernels: Mapping[Any, Any] | None = None,
    ) -> Program:
        """`optimize=False` keeps the IR plain; `strict=True` refuses to run an op on the host;
        `kernels` maps an op's name to MLIR text, a `.mlir` file or a Python function."""
        from explorer.api.program import compile_program

        return compile_program(self, device, optimize, strict, kernels)

    def __repr__(self) -> str:
        graph = self._recording.graph
        counts = (len(graph.ops), len(graph.inputs), len(graph.outputs))
        return "<Computation: {} ops, {} inputs, {} outputs>".format(*counts)


def _output_names(recording: Recording) -> dict[int, str]:
    """By position: "logits" for a field of the result, "output 1" for an item of a tuple."""
    tensors = [index for index, x in enumerate(recording.returned) if type(x) is Value]
    paths = recording.paths("")
    names = {}
    for position, index in enumerate(tensors):
        name = dotted(paths.get(index, "")).removeprefix(".")
        names[position] = f"output {name}" if name[:1].isdigit() else name
    return names


def require_name(name: object) -> None:
    if not isinstance(name, str) or not name.strip():
        raise ExplorerError(f"A parameter's name is a string that is not blank, not {name!r}.")


def debug_string(graph: Graph, writes: Mapping[int, int], in_mark_step: bool) -> str:
    """The five sections of torch-mlir's reference lazy backend."""
    names = "".join(f"    {printable(graph.names[value])}\n" for value in graph.inputs)
    aliases = "".join(f"Output: {i} -> Input param: {j}\n" for i, j in writes.items())
    return (
        f"JIT Graph:\n{graph_text(graph)[0]}\n\n"
        f"MLIR:\n{printer.for_reading(graph).text}\n"
        f"Parameter names:\n{names}\n"
        f"Input/Output Alias Mapping:\n{aliases}\n"
        f"In Mark Step: {str(in_mark_step).lower()}\n"
    )
