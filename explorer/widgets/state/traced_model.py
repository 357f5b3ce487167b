"""A trace that the widget makes itself, and can make again on other inputs."""

from __future__ import annotations

import contextlib
import functools
import os
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from explorer.api.computation import Computation
from explorer.graph import Frame
from explorer.recording import provenance
from explorer.recording.state import Snapshot, private_copy
from explorer.recording.tracing.trace import Recording, record
from explorer.widgets.frontend.protocol import Problem
from explorer.widgets.frontend.synced import describe_error
from explorer.widgets.state.inputs import Inputs

_LIBRARIES = (os.path.dirname(torch.__file__), str(Path(__file__).parents[2]))


@dataclass(frozen=True)
class Failure:
    error: Exception
    stack: tuple[Frame, ...]  # the user's lines, outermost first
    module: str
    is_from_an_op: bool  # so the message is PyTorch's or ours, and quotes nothing of the user's

    def describe(self) -> Problem:
        described = describe_error(self.error)
        return {**described, "message": f"{self._where}. {described['message']}"}

    def describe_in_public(self) -> Problem:
        """Describes the failure for a published page, with no traceback and no excerpt."""
        said = f": {self.error}".partition("\n")[0] if self.is_from_an_op else ""
        return {"message": f"{self._where}. {type(self.error).__name__}{said}"}

    @property
    def _where(self) -> str:
        place = f" at {self.stack[-1].place}" if self.stack else ""
        return f"The model raised{place}{f' in {self.module}' if self.module else ''}"


class TracedModel:
    """If the model raises, this is the graph up to there."""

    def __init__(
        self, model: Any, call: Inputs, mode: str = "", first: TracedModel | None = None
    ) -> None:
        """`first` is the trace that the user's cell made, if this is a later one."""
        self.model, self.mode = model, mode
        self.given: Inputs = first.given if first else call
        error, args, kwargs = None, call.args, call.kwargs
        self._copied: Snapshot | None = None
        if first:  # the user's own threads may be using the model
            self._copied = Snapshot({getattr(model, "__name__", "self"): model})
            model, args, kwargs = private_copy((model, args, kwargs))
            # The program knows a module or a function among its arguments by identity.
            call = Inputs(args, kwargs).with_arrays([x for _, x in call.arrays()])
        if mode:
            model.train(mode == "train")
        try:
            recording = record(model, args, kwargs)
        except Exception as raised:
            if not hasattr(raised, "partial_recording"):
                raise
            recording, error = raised.partial_recording, raised
        if first:
            recording = _called_from(recording, first.computation.recording.signature.source.stack)
        self.computation: Computation = Computation(recording)
        self.call = call
        self.new_names: dict[str, str] = {}  # the user's, by those that earlier traces gave
        self.failure = _failure(error, model, recording.signature.source.stack) if error else None

    def again(self, wanted: Sequence[Sequence[str]], mode: str) -> TracedModel:
        """Retraces at other shapes or dtypes, from the user's own tensors, and keeps renames."""
        traced = TracedModel(self.model, self.given.changed(self.model, wanted), mode, self)
        before, names = self.computation, traced.computation.names
        traced.new_names = self.new_names | {
            name: before.names[x] for x, name in before.recording.graph.names.items()
        }
        renamed = {value: traced.new_names.get(name, name) for value, name in names.items()}
        if len(set(renamed.values())) == len(renamed):
            names.update(renamed)
        return traced

    def changes_since(self) -> list[str]:
        """Returns the paths of the model's attributes that changed after it was copied to trace."""
        origin = self.computation.recording.origin
        ignored = (".grad", ".training") if self.mode else (".grad",)
        return [
            change.path
            for change in (self._copied.changes() if self._copied else ())
            if origin and not change.is_of_rng and change.path not in origin.volatile
            if not change.path.endswith(ignored)
        ]


def _called_from(recording: Recording, callers: tuple[Frame, ...]) -> Recording:
    """A trace that a click began has a line of ipywidgets as its caller, in place of the user's."""
    wrong = recording.signature.source.stack

    @functools.cache
    def corrected(source: Any) -> Any:
        if source.stack[: len(wrong)] != wrong:
            return source
        return replace(source, stack=(*callers, *source.stack[len(wrong) :]))

    graph = recording.graph
    ops = tuple(replace(op, sources=tuple(map(corrected, op.sources))) for op in graph.ops)
    signature = replace(recording.signature, source=corrected(recording.signature.source))
    return replace(recording, graph=replace(graph, ops=ops), signature=signature)


def _failure(error: Exception, model: Any, callers: tuple[Frame, ...]) -> Failure:
    paths = {}
    if isinstance(model, torch.nn.Module):
        paths = {id(module): path for path, module in model.named_modules()}
    stack, module, is_from_an_op = [], "", False
    for frame, line in traceback.walk_tb(error.__traceback__):
        with contextlib.suppress(KeyError):
            module = paths[id(frame.f_locals["self"])]
        file = frame.f_code.co_filename
        if not file.startswith(tuple(library + os.sep for library in _LIBRARIES)):
            stack.append(provenance.frame_at(file, frame.f_code, line))
            is_from_an_op = False
        is_from_an_op |= frame.f_code.co_name == "__torch_dispatch__"
    return Failure(error, tuple(stack) or callers, module, is_from_an_op)
