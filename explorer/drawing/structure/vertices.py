"""A graph without its plumbing: the vertices that a figure shows, and what each one depends on."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from explorer.drawing.structure.plumbing import ALIAS, find_plumbing, is_constant, is_layer
from explorer.graph import Argument, Graph, Op, Scope, Source, Value

ModuleArguments = Mapping[str, Mapping[Value, Argument]]  # by the module's path
_UNNAMED = re.compile(r"(p|%?arg)\d+|constant(_\d+)?")


@dataclass(frozen=True)
class AnnotatedGraph:
    """A graph, and what its owner knows about it besides."""

    graph: Graph
    output_names: Mapping[int, str] = field(default_factory=dict)
    writes: Mapping[int, int] = field(default_factory=dict)  # output position -> input position
    renamed: frozenset[Value] = frozenset()
    module_arguments: ModuleArguments = field(default_factory=dict)

    def name(self, position: int) -> str:
        return self.graph.names.get(self.graph.inputs[position], f"arg{position}")


@dataclass(eq=False, slots=True)
class ViewChain:
    """A tensor on its way through plumbing. The first view is the result of a vertex."""

    value: Value
    source: Source
    earlier: ViewChain | None = None

    def __iter__(self) -> Iterator[ViewChain]:
        """The latest first."""
        view: ViewChain | None = self
        while view:
            yield view
            view = view.earlier


@dataclass(eq=False, slots=True)
class Vertex:
    """A visible op, an input or an output. `sources` are the vertices that it takes data from."""

    kind: Literal["input", "op", "output"]
    op: Op | None = None
    name: str = ""
    type: Any = None  # of its first result
    sources: dict[Vertex, list[ViewChain]] = field(default_factory=dict)  # with what it gets
    inputs: list[int] = field(default_factory=list)  # the input that it is, or its weights
    ops: list[int] = field(default_factory=list)  # its op, then the plumbing that it stands for
    origin: Source = field(default_factory=Source)
    scopes: tuple[Scope, ...] = ()
    index: int = 0
    carried: dict[Vertex, None] = field(default_factory=dict)  # sources in the last copy or turn
    twins: list[Vertex] = field(default_factory=list)  # the same vertex in the folded copies
    title: str = ""  # in place of the usual label
    remark: str = ""  # such as "12 heads, causal"


def find_vertices(
    annotated: AnnotatedGraph, plumbing: bool, is_hidden_by_user: Callable[[Source], bool]
) -> list[Vertex]:
    """In an order in which each vertex follows its sources."""
    graph = annotated.graph
    operands = [op.operands for op in graph.ops]
    hidden = [False] * len(operands) if plumbing else find_plumbing(graph, operands)
    hidden = [
        x or op.name == ALIAS or is_hidden_by_user(op.source)
        for x, op in zip(hidden, graph.ops, strict=True)
    ]
    back_edges: list[tuple[Vertex, Value]] = []
    vertices: list[Vertex] = []
    behind: dict[Value, tuple[Vertex | int, ...]] = {}  # an int is a weight's position
    views: dict[Value, ViewChain] = {}

    def add(vertex: Vertex, used: Sequence[Value]) -> Vertex:
        for value in used:
            if value not in behind:
                back_edges.append((vertex, value))
            for found in behind.get(value, ()):
                if isinstance(found, Vertex):
                    taken = vertex.sources.setdefault(found, [])
                    taken += [views[value]] if value in views else []
                elif found not in vertex.inputs:
                    vertex.inputs.append(found)
        vertices.append(vertex)
        return vertex

    for position, value in enumerate(graph.inputs):
        if is_constant(graph, value) and not plumbing:
            continue
        if value in graph.weights:
            behind[value] = (position,)
        else:
            vertex = Vertex("input", None, annotated.name(position), value.type, inputs=[position])
            behind[value], views[value] = (add(vertex, ()),), ViewChain(value, Source())
    owners: list[Vertex | None] = []
    for op, used, is_hidden in zip(graph.ops, operands, hidden, strict=True):
        source = op.source
        if is_hidden:
            found = behind.get(used[0], ()) if used else ()
            if used[1:]:
                found = tuple(dict.fromkeys(x for value in used for x in behind.get(value, ())))
            owners.append(_adopter(source, found))
        else:
            type = op.results[0].type if op.results else None
            vertex = Vertex("op", op, op.name, type, origin=source, scopes=source.scopes)
            found = (add(vertex, used),)
            owners.append(vertex)
            vertex.ops.append(len(owners) - 1)
        for result in op.results:
            behind[result] = found
            if not is_hidden:
                views[result] = ViewChain(result, source)
            elif used and used[0] in views and found == behind[used[0]]:
                views[result] = ViewChain(result, source, views[used[0]])
    for position, name in _shown_outputs(annotated, views).items():
        value = graph.outputs[position]
        add(Vertex("output", None, name, value.type), [value])
    for vertex, value in back_edges:
        vertex.carried.update((x, None) for x in behind.get(value, ()) if isinstance(x, Vertex))
    _share_out(graph, operands, hidden, owners)
    return _with_unshown_weights(annotated, vertices)


def _shown_outputs(annotated: AnnotatedGraph, views: Mapping[Value, ViewChain]) -> dict[int, str]:
    """A step of the lazy device returns every tensor that is still alive, without a name. Its
    gradients and its optimizer's state are left out where the update shows what became of them."""
    graph, names = annotated.graph, annotated.output_names
    has_update = any(views[x].source.phase == "optimizer" for x in graph.outputs if x in views)
    kinds = {}
    for position, value in enumerate(graph.outputs):
        phase = views[value].source.phase if value in views else "forward"
        is_implied = has_update and phase != "forward" and not names.get(position)
        if position not in annotated.writes and not is_implied:
            kinds[position] = "gradient" if phase == "backward" else "output"
    if len(plain := [position for position, kind in kinds.items() if kind == "output"]) > 1:
        kinds |= {position: f"output {position}" for position in plain}
    return {position: names.get(position) or kind for position, kind in kinds.items()}


def _adopter(source: Source, behind: tuple[Vertex | int, ...]) -> Vertex | None:
    """The vertex of the same layer or line whose result an op reshapes, as in `linear`."""
    vertex, scopes = behind[0] if len(behind) == 1 else None, source.scopes
    if not isinstance(vertex, Vertex) or vertex.op is None or vertex.scopes != scopes:
        return None
    return vertex if (scopes and is_layer(scopes[-1].kind)) or vertex.origin == source else None


def _share_out(
    graph: Graph,
    operands: Sequence[tuple[Value, ...]],
    hidden: Sequence[bool],
    owners: list[Vertex | None],
) -> None:
    """Gives each hidden op to a vertex, so that its cost and its handle are in the picture. That
    is the one that reads it, unless a neighbour ran in more of the same modules."""
    previous: list[Vertex | None] = []
    for owner in owners:
        previous.append(owner or (previous[-1] if previous else None))
    readers: dict[Value, Vertex] = {}
    following = None
    for position, op in reversed(list(enumerate(graph.ops))):
        if not hidden[position]:
            following = owners[position]
        elif not owners[position]:
            near = [*map(readers.get, op.results), previous[position], following]
            depth = functools.partial(_shared_depth, op.source.scopes)
            owners[position] = max(filter(None, near), key=depth, default=None)
        if owner := owners[position]:
            readers.update(dict.fromkeys(operands[position], owner))
    for position, owner in enumerate(owners):
        if hidden[position] and owner:
            owner.ops.append(position)


def _shared_depth(scopes: Sequence[Scope], vertex: Vertex) -> int:
    own = vertex.origin.scopes
    if own is scopes:
        return len(own)
    pairs = enumerate(zip(scopes, own, strict=False))
    return next((n for n, (a, b) in pairs if a is not b and a != b), min(len(scopes), len(own)))


def _with_unshown_weights(annotated: AnnotatedGraph, vertices: list[Vertex]) -> list[Vertex]:
    """A renamed weight that only plumbing reads becomes an input, so that its name shows."""
    if not annotated.renamed:
        return vertices
    shown = {position for vertex in vertices for position in vertex.inputs}
    lone = [
        Vertex("input", None, annotated.name(position), value.type, inputs=[position])
        for position, value in enumerate(annotated.graph.inputs)
        if value in annotated.renamed and position not in shown
    ]
    return lone + vertices


def chosen_names(annotated: AnnotatedGraph) -> set[int]:
    """The weights whose names a person chose, as opposed to their module's path."""
    graph = annotated.graph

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
        if value in annotated.renamed or not is_plain(annotated.name(position))
    }
