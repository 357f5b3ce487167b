"""A recorded graph as a compilation unit: its names, text, figure and signature."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from explorer.analysis.ir.program_ir import ProgramIr, SegmentIr
from explorer.api.examples import random_inputs
from explorer.api.unit import BoundCall, Unit
from explorer.compiler.toolchain import ATEN, ONNX, TORCH
from explorer.errors import ExplorerError, GuardError
from explorer.execution.plan import HostSegment, Plan
from explorer.execution.run import Executable
from explorer.graph import Dim, Graph, LinkedText, Sizes, Value
from explorer.graph.names import closest, dotted
from explorer.graph.text import graph_text, printable
from explorer.lowering import printer
from explorer.recording.onnx import calls
from explorer.recording.tracing import arguments
from explorer.recording.tracing.trace import Recording
from explorer.runtime.buffers import Buffer

if TYPE_CHECKING:
    from explorer.drawing import Figure


@dataclass(frozen=True)
class Parameter:
    """An input of the graph: an argument, a weight, a buffer or a constant."""

    name: str
    shape: tuple[Dim, ...]
    dtype: torch.dtype


class Recorded(Unit):
    """The part of a Computation that its programs share, so that a rename reaches them."""

    def __init__(
        self, recording: Recording, ran_as: Executable | None = None, in_mark_step: bool = False
    ) -> None:
        """`ran_as` is the executable of a step that the lazy device or Dynamo has run."""
        self.recording, self.ran_as, self._in_mark_step = recording, ran_as, in_mark_step
        self.first_stages = (ONNX, ATEN, TORCH) if recording.file else (ATEN, TORCH)
        self.defaults_to_examples = bool(recording.file)
        self.names = dict(recording.graph.names)
        self.on_rename: list[Callable[[Value, str, str], None]] = []  # the old name, then the new

    @property
    def graph(self) -> Graph:
        """The recorded graph with the current names, and with tiers if a device has run it."""
        graph = replace(self.recording.graph, names=dict(self.names))
        return self.ran_as.plan.with_tiers(graph) if self.ran_as else graph

    @property
    def parameters(self) -> list[Parameter]:
        return [Parameter(self.names[x], *x.type) for x in self.recording.graph.inputs]

    def set_parameter_name(self, old: str, new: str) -> None:
        """Renames an input in every view. Names are for display, so nothing is recompiled."""
        by_name = {name: value for value, name in self.names.items()}
        if old not in by_name:
            raise ExplorerError(f"No parameter is named {old!r}. {closest(old, by_name)}")
        require_name(new)
        if new != old and new.strip() in {name.strip() for name in by_name if name != old}:
            raise ExplorerError(f"Another parameter is already named {new!r}. Choose another name.")
        self.names[by_name[old]] = new
        for listener in self.on_rename:
            listener(by_name[old], old, new)

    def to_string(self) -> str:
        """Returns the ops as recorded, in MLIR's torch dialect."""
        return str(printer.for_reading(self.graph))

    def debug_string(self) -> str:
        return str(self.debug_text(self.graph))

    def debug_text(self, graph: Graph) -> LinkedText:
        """Returns the five sections that torch-mlir's reference lazy backend prints."""
        text = LinkedText()
        text.add("JIT Graph:")
        text.extend(graph_text(graph))
        text.add("", "MLIR:")
        text.extend(printer.for_reading(graph))
        text.add("Parameter names:")
        for name in map(graph.names.__getitem__, graph.inputs):
            text.add(f"    {printable(name)}", parameter=name)
        aliases = (f"Output: {i} -> Input param: {j}" for i, j in self.recording.writes.items())
        text.add("", "Input/Output Alias Mapping:", *aliases)
        text.add("", f"In Mark Step: {str(self._in_mark_step).lower()}", "")
        return text

    def planned_graph(self, plan: Plan) -> Graph:
        graph = plan.with_tiers(self.graph)
        return replace(graph, constants=plan.graph.constants, launches=plan.launches)

    def program_ir(self, plan: Plan, parts: Sequence[SegmentIr | HostSegment]) -> ProgramIr:
        graph = self.planned_graph(plan)
        inputs = dict(zip(graph.inputs, plan.graph.inputs, strict=False))
        named = dict(zip(plan.graph.inputs, self.input_names(), strict=False))
        made = _made_at_load(plan.at_load, named)
        return ProgramIr(
            graph,
            plan.target,
            parts,
            named | {x: f"{own[0] if own else 'constant'}@load" for x, own in made.items()},
            frozenset((*(inputs[weight] for weight in graph.weights), *made)),
            tuple(plan.values[output] for output in plan.graph.outputs),
            plan.rewrites,
            callers=self.recording.signature.source.stack,
            made_from=made,
            folded=plan.folded,
            misses=plan.misses,
            file=self.recording.file,
        )

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> BoundCall:
        signature = self.recording.signature
        try:
            return BoundCall(*signature.match(args, kwargs))
        except GuardError as error:
            if not self.recording.file:
                raise
            given = arguments.named(signature.positional, args, kwargs)
            raise calls.explained(error, self.recording, given) from None

    def result(
        self, outputs: Sequence[Buffer], sizes: Sizes, targets: Mapping[str, Any] | None,
        as_tensor: Callable[[Buffer], Any] = Buffer.copy,
    ) -> Any:  # fmt: skip
        return self.recording.result_from(outputs, sizes, as_tensor, targets)

    def example_inputs(self) -> list[Any]:
        signature, sizes = self.recording.signature, self.recording.examples
        if list(signature.expected) != signature.paths:
            raise ExplorerError(
                "Inputs can be made up only for a model whose arguments are all tensors. Pass "
                "inputs of your own."
            )
        return random_inputs([type.resolved(sizes) for type in signature.types])

    def input_names(self) -> list[str]:
        return [self.names[x] for x in self.recording.graph.inputs]

    def output_names(self) -> list[str]:
        """Names each output of the graph, as in "output.logits" and "write to x"."""
        recording, graph = self.recording, self.recording.graph
        paths = {
            recording.returned[index]: re.sub(r"\['(\w+)'\]", r".\1", path)
            for index, path in recording.paths("output").items()
        }
        return [
            f"write to {self.names[graph.inputs[recording.writes[index]]]}"
            if index in recording.writes
            else paths.get(output, f"output {index}")
            for index, output in enumerate(graph.outputs)
        ]

    def draw(self, **options: Any) -> Figure:
        """A picture of the graph, which shows itself in a notebook and has `save(path)`.

        fit: "slide", "column", "page" or (width, height) in points, with `min_font`
        depth, expand, collapse, focus, fold, plumbing: how much is shown
        overlay: "flops", "memory", "phase", a diff, or values by module path; a Program
            also takes "fusion", "tier", a profile or a verification
        theme: "light", "dark", "print" or "projector"
        labels, colors, hide, groups, callouts: the author's own, by path or by shown name
        style ("code" or "paper"), shapes, batch, mark_frozen
        direction ("down", "up" or "right"), wrap, highlight, title
        """
        return self.draw_graph(self.graph, **options)

    def draw_graph(
        self, graph: Graph, dispatches: Callable[[], Iterable[Any]] | None = None, /, **options: Any
    ) -> Figure:
        from explorer.drawing import AnnotatedGraph, draw

        recording = self.recording
        renamed = frozenset(x for x, name in self.names.items() if name != recording.graph.names[x])
        labels = {} if self.ran_as else _output_labels(recording)  # a step returns no structure
        facts = labels, recording.writes, renamed, recording.module_arguments
        annotated = AnnotatedGraph(graph, *facts, recording.size_names, recording.trainable)
        return draw(annotated, dispatches, **options)


def _made_at_load(graph: Graph, names: Mapping[Value, str]) -> dict[Value, tuple[str, ...]]:
    """Returns the names of the weights behind each value that was folded or packed."""
    behind: dict[Value, tuple[str, ...]] = {x: (names[x],) for x in graph.inputs}
    for op in graph.ops:
        own = tuple(dict.fromkeys(name for x in op.operands for name in behind[x]))
        behind.update(dict.fromkeys(op.results, own))
    return {x: behind[x] for x in graph.outputs}


def _output_labels(recording: Recording) -> dict[int, str]:
    """Labels outputs by position: "logits" for a field, "output 1" for an item of a tuple."""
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
