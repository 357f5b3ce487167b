"""A graph without its plumbing: the steps that a figure shows, and what each one depends on."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from explorer.drawing.structure.plumbing import find_plumbing, is_constant, is_layer
from explorer.graph import Graph, Op, Scope, Source, Value

_UNNAMED = re.compile(r"(p|%?arg)\d+|constant(_\d+)?")


@dataclass(frozen=True)
class Subject:
    """A graph, and what its owner knows about it besides."""

    graph: Graph
    output_names: Mapping[int, str] = field(default_factory=dict)
    writes: Mapping[int, int] = field(default_factory=dict)  # output position -> input position
    renamed: frozenset[Value] = frozenset()

    def name(self, position: int) -> str:
        return self.graph.names.get(self.graph.inputs[position], f"arg{position}")


@dataclass(eq=False, slots=True)
class View:
    """A tensor on its way through plumbing. The first view is the result of a step."""

    type: Any
    source: Source
    earlier: View | None = None


@dataclass(eq=False, slots=True)
class Step:
    """A visible op, an input or an output. `sources` are the steps that it takes data from."""

    kind: Literal["input", "op", "output"]
    op: Op | None = None
    name: str = ""
    type: Any = None  # of its first result
    sources: dict[Step, View | None] = field(default_factory=dict)  # and what it gets of each
    inputs: list[int] = field(default_factory=list)  # the input that it is, or its weights
    ops: list[int] = field(default_factory=list)  # its op, then the plumbing that it stands for
    origin: Source = field(default_factory=Source)
    scopes: tuple[Scope, ...] = ()
    index: int = 0
    carried: dict[Step, None] = field(default_factory=dict)  # its sources in the previous copy
    twins: list[Step] = field(default_factory=list)  # the same step in the folded copies


def find_steps(subject: Subject, plumbing: bool) -> list[Step]:
    """In an order in which each step follows its sources."""
    graph = subject.graph
    operands = [op.operands for op in graph.ops]
    hidden = [False] * len(operands) if plumbing else find_plumbing(graph, operands)
    steps: list[Step] = []
    behind: dict[Value, tuple[Step | int, ...]] = {}  # an int is a weight's position
    views: dict[Value, View] = {}

    def add(step: Step, used: Sequence[Value]) -> Step:
        for value in used:
            for found in behind.get(value, ()):
                if isinstance(found, Step):
                    step.sources.setdefault(found, views.get(value))
                elif found not in step.inputs:
                    step.inputs.append(found)
        steps.append(step)
        return step

    for position, value in enumerate(graph.inputs):
        if is_constant(graph, value) and not plumbing:
            continue
        if value in graph.weights:
            behind[value] = (position,)
        else:
            step = Step("input", None, subject.name(position), value.type, inputs=[position])
            behind[value] = (add(step, ()),)
    owners: list[Step | None] = []
    for op, used, is_hidden in zip(graph.ops, operands, hidden, strict=True):
        source = op.source
        if is_hidden:
            found = behind.get(used[0], ()) if used else ()
            if used[1:]:
                found = tuple(dict.fromkeys(x for value in used for x in behind.get(value, ())))
            owners.append(_adopter(source, found))
        else:
            type = op.results[0].type if op.results else None
            step = Step("op", op, op.name, type, origin=source, scopes=source.scopes)
            found = (add(step, used),)
            owners.append(step)
            step.ops.append(len(owners) - 1)
        for result in op.results:
            behind[result] = found
            if not is_hidden:
                views[result] = View(result.type, source)
            elif used and used[0] in views and found == behind[used[0]]:
                views[result] = View(result.type, source, views[used[0]])
    for position, name in _shown_outputs(subject, views).items():
        value = graph.outputs[position]
        add(Step("output", None, name, value.type), [value])
    _share_out(graph, operands, hidden, owners)
    return _with_unshown_weights(subject, steps)


def _shown_outputs(subject: Subject, views: Mapping[Value, View]) -> dict[int, str]:
    """A step of the lazy device returns every tensor that is still alive, without a name. Its
    gradients and its optimizer's state are left out where the update shows what became of them."""
    graph, names = subject.graph, subject.output_names
    has_update = any(views[x].source.phase == "optimizer" for x in graph.outputs if x in views)
    kinds = {}
    for position, value in enumerate(graph.outputs):
        phase = views[value].source.phase if value in views else "forward"
        is_implied = has_update and phase != "forward" and not names.get(position)
        if position not in subject.writes and not is_implied:
            kinds[position] = "gradient" if phase == "backward" else "output"
    if len(plain := [position for position, kind in kinds.items() if kind == "output"]) > 1:
        kinds |= {position: f"output {position}" for position in plain}
    return {position: names.get(position) or kind for position, kind in kinds.items()}


def _adopter(source: Source, behind: tuple[Step | int, ...]) -> Step | None:
    """The step of the same layer or line whose result an op reshapes, as in `linear`."""
    step, scopes = behind[0] if len(behind) == 1 else None, source.scopes
    if not isinstance(step, Step) or step.op is None or step.scopes != scopes:
        return None
    return step if (scopes and is_layer(scopes[-1].kind)) or step.origin == source else None


def _share_out(
    graph: Graph,
    operands: Sequence[tuple[Value, ...]],
    hidden: Sequence[bool],
    owners: list[Step | None],
) -> None:
    """Gives each hidden op to a step, so that its cost and its handle are in the picture."""
    readers: dict[Value, Step] = {}
    for position in reversed(range(len(owners))):
        for result in graph.ops[position].results:
            owners[position] = owners[position] or readers.get(result)
        if owner := owners[position]:
            for value in operands[position]:
                readers[value] = owner
    nearest = next((owner for owner in owners if owner), None)
    for position, owner in enumerate(owners):
        nearest = owner or nearest
        if hidden[position] and nearest:
            nearest.ops.append(position)


def _with_unshown_weights(subject: Subject, steps: list[Step]) -> list[Step]:
    """A renamed weight that only plumbing reads becomes an input, so that its name shows."""
    if not subject.renamed:
        return steps
    shown = {position for step in steps for position in step.inputs}
    lone = [
        Step("input", None, subject.name(position), value.type, inputs=[position])
        for position, value in enumerate(subject.graph.inputs)
        if value in subject.renamed and position not in shown
    ]
    return lone + steps


def chosen_names(subject: Subject) -> set[int]:
    """The weights whose names a person chose, as opposed to their module's path."""
    graph = subject.graph

    @functools.cache
    def roots() -> set[str]:
        return {x.partition(".")[0] for x in {op.source.module for op in graph.ops}} - {""}

    def is_plain(name: str) -> bool:
        if name.endswith((".weight", ".bias")):  # if tied, named after a module that never ran
            return True
        is_path = "." in name and (not roots() or name.partition(".")[0] in roots())
        return is_path or bool(_UNNAMED.fullmatch(name))

    return {
        position
        for position, value in enumerate(graph.inputs)
        if value in graph.weights
        if value in subject.renamed or not is_plain(subject.name(position))
    }


def _type_in(step: Step, source: Step) -> Any:
    """Of the tensor from `source`, as it enters the outermost module of `step`."""
    view = step.sources[source]
    while view and view.earlier and step.scopes[0] in view.source.scopes:
        view = view.earlier
    return view.type if view and step.scopes[0] not in view.source.scopes else source.type


def focused(steps: Sequence[Step], path: str) -> list[Step]:
    """The steps inside a module, with an input or an output for each edge that leaves it."""
    inside: dict[Step, None] = {}
    for step in steps:
        for level, scope in enumerate(step.scopes):
            if scope.path == path or scope.path.startswith(path + "."):
                inside[step], step.scopes = None, step.scopes[level:]
                break
    inputs: dict[Step, Step] = {}
    for step in inside:
        for source in step.sources:
            if source not in inside and source not in inputs:
                name = source.name if source.kind == "input" else ""
                given = source.inputs if source.kind == "input" else []
                inputs[source] = Step("input", None, name, _type_in(step, source), inputs=given)
    outside = (step for step in steps if step not in inside)
    read = {x: view for step in outside for x, view in step.sources.items() if x in inside}
    outputs = [Step("output", None, "", x.type, {x: view}) for x, view in read.items()]
    for step in inside:
        step.sources = {
            inputs.get(x, x): None if x in inputs else v for x, v in step.sources.items()
        }
    for ends in (list(inputs.values()), outputs):
        for number, end in enumerate(ends):
            end.name = end.name or (end.kind if len(ends) == 1 else f"{end.kind} {number}")
    return [*inputs.values(), *inside, *outputs]
