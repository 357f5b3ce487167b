"""A graph without its plumbing: the vertices that a figure shows, and what each one depends on."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from explorer.drawing.structure.hidden_branches import without_hidden_branches
from explorer.drawing.structure.learned_inputs import is_taken_as_data, owner_scopes
from explorer.drawing.structure.plumbing import (
    ALIAS,
    base_name,
    find_plumbing,
    is_constant,
    is_in_linear,
    is_layer,
    reads_only_a_shape,
)
from explorer.graph import Argument, Graph, Op, Scope, Source, Value
from explorer.graph.names import join_path

ModuleArguments = Mapping[str, Mapping[Value, Argument]]  # by the module's path
_MAX_SKIP = 100  # vertices
_UNNAMED = re.compile(r"(p|%?arg)\d+|constant(_\d+)?")
# The names that ONNX exporters make up, such as "onnx::MatMul_712", "val_3" and "193".
NUMBERED = re.compile(r"(\w+::\w+|\d+|(val|_v|permute)_\d+)(_quantized|_scale|_zero_point)?|/.+")


@dataclass(frozen=True)
class AnnotatedGraph:
    """A graph, with names and other facts for its figures."""

    graph: Graph
    output_names: Mapping[int, str] = field(default_factory=dict)
    writes: Mapping[int, int] = field(default_factory=dict)  # output position -> input position
    renamed: frozenset[Value] = frozenset()
    module_arguments: ModuleArguments = field(default_factory=dict)
    size_names: Mapping[tuple[int, int], str] = field(default_factory=dict)  # by input and axis
    trainable: Mapping[int, bool] = field(default_factory=dict)  # by each parameter's position

    @functools.cached_property
    def plumbing(self) -> list[bool]:
        """For each op, whether it is hidden. The zeros that a stack of blocks starts from show."""
        graph = self.graph
        hidden = find_plumbing(graph, [op.operands for op in graph.ops])
        blocks = (x for path, x in self.module_arguments.items() if path.endswith(".0"))
        passed = {
            value for arguments in blocks for value, x in arguments.items() if "mask" not in x.name
        }
        return [
            is_hidden and not (reads_only_a_shape(op.name) and op.results[0] in passed)
            for is_hidden, op in zip(hidden, graph.ops, strict=True)
        ]

    @functools.cached_property
    def op_paths(self) -> list[str]:
        """The address of each op, such as "encoder.add#2". Plumbing is numbered last."""
        ops, paths = self.graph.ops, [""] * len(self.graph.ops)
        counts: collections.Counter[str] = collections.Counter()
        for position in sorted(range(len(ops)), key=self.plumbing.__getitem__):
            path = join_path(ops[position].source.module, base_name(ops[position].name))
            counts[path] += 1
            paths[position] = f"{path}#{counts[path]}"
        return paths

    def name(self, position: int) -> str:
        return self.graph.names.get(self.graph.inputs[position], f"arg{position}")


@dataclass(eq=False, slots=True)
class ViewChain:
    """A tensor on its way through plumbing. The first view is the result of a vertex."""

    value: Value
    source: Source
    earlier: ViewChain | None = None

    def __iter__(self) -> Iterator[ViewChain]:
        """Yields the views, latest first."""
        view: ViewChain | None = self
        while view:
            yield view
            view = view.earlier

    @property
    def restores_batch(self) -> bool:
        """Whether it undoes, on the same line, the flattening of a matmul's batch dimensions."""
        made = self.earlier
        if made is None or made.earlier or made.source != self.source:
            return False
        old, new = (getattr(x.value.type, "shape", ()) for x in (made, self))
        return len(new) > len(old) > 1 and new[-1:] == old[-1:]


@dataclass(eq=False, slots=True)
class Vertex:
    """A visible op, an input or an output. It takes data from `preds`, its predecessors."""

    kind: Literal["input", "op", "output"]
    op: Op | None = None
    name: str = ""
    type: Any = None  # of its first result
    preds: dict[Vertex, list[ViewChain]] = field(default_factory=dict)  # and their tensors
    inputs: list[int] = field(default_factory=list)  # the input that it is, or its weights
    ops: list[int] = field(default_factory=list)  # its op, then the plumbing that it stands for
    origin: Source = field(default_factory=Source)
    scopes: tuple[Scope, ...] = ()
    index: int = 0
    # Sources in the previous copy or iteration.
    carried: dict[Vertex, None] = field(default_factory=dict)
    folded_copies: list[Vertex] = field(
        default_factory=list
    )  # the same vertex in the folded copies
    path: str = ""  # its address: "encoder.add#2", "input:x" or "output:logits"
    is_learned: bool = False  # an input that is a weight, such as a position embedding
    title: str = ""  # an input's or an output's name in words
    label: str = ""  # the author's
    colour: str = ""  # the author's
    is_named: bool = False  # the author has grouped it, or labelled an edge that enters it
    remark: str = ""  # such as "12 heads, causal"

    @property
    def all_copies(self) -> tuple[Vertex, ...]:
        return self, *self.folded_copies


def paths_of(vertices: Sequence[Vertex]) -> tuple[str, ...]:
    """Returns the addresses of the vertices and of their folded copies."""
    return tuple(copy.path for vertex in vertices for copy in vertex.all_copies)


def readers_of(vertices: Sequence[Vertex]) -> dict[Vertex, list[Vertex]]:
    readers: dict[Vertex, list[Vertex]] = collections.defaultdict(list)
    for vertex in vertices:
        for source in vertex.preds:
            readers[source].append(vertex)
    return readers


def find_vertices(
    annotated: AnnotatedGraph,
    plumbing: bool,
    removed: Collection[int] = (),
    shown: Collection[int] = (),
) -> list[Vertex]:
    """Returns the vertices in an order in which each follows its `preds`. The author has `removed`
    the ops at some positions, and has had some plumbing `shown`."""
    graph = annotated.graph
    removed, left = without_hidden_branches(graph, annotated.plumbing, removed)
    operands = [
        () if reads_only_a_shape(op.name) and not plumbing else left.get(position, op.operands)
        for position, op in enumerate(graph.ops)
    ]
    hidden = [
        (is_plumbing and not plumbing and n not in shown) or op.name == ALIAS or n in removed
        for n, (is_plumbing, op) in enumerate(zip(annotated.plumbing, graph.ops, strict=True))
    ]
    back_edges: list[tuple[Vertex, Value]] = []
    vertices: list[Vertex] = []
    behind: dict[Value, tuple[Vertex | int, ...]] = {}  # an int is a weight's position
    views: dict[Value, ViewChain] = {}
    learned: dict[tuple[int, tuple[Scope, ...]], Vertex] = {}
    batched: dict[Value, ViewChain] = {}  # each matmul's result, in the shape that Python saw

    def reaching(value: Value, reader: Source) -> ViewChain:
        """Returns the views up to the reader, with any that recording skipped put back."""
        chain = views[value]
        between = batched.get(value)
        for scope in (x for x in reader.scopes[::-1] if x not in chain.source.scopes):
            if value not in (passed := annotated.module_arguments.get(scope.path, {})):
                given = (views[x] for x in passed if x in views)
                between = next((x for x in given if chain in x), between)
        return ViewChain(value, reader, between) if between else chain

    def learned_input(position: int, reader: Vertex) -> Vertex:
        """Adds a weight as an input, in its own module, just before its first reader."""
        name, type = annotated.name(position), graph.inputs[position].type
        scopes = owner_scopes(name, reader.scopes)
        if (position, scopes) not in learned:
            vertex = Vertex("input", None, name, type, {}, [position], scopes=scopes)
            vertex.path, vertex.origin = f"input:{name}", Source((), scopes)
            vertex.is_learned = True
            part, place = reader.scopes[: len(scopes) + 1], len(vertices)
            while place and part != scopes and vertices[place - 1].scopes[: len(part)] == part:
                place -= 1
            vertices.insert(place, learned.setdefault((position, scopes), vertex))
        return learned[position, scopes]

    def add(vertex: Vertex, used: Sequence[Value]) -> Vertex:
        for value in used:
            if value not in behind:
                back_edges.append((vertex, value))
            for found in behind.get(value, ()):
                if isinstance(found, int) and vertex.op and len(behind[value]) == 1:
                    weight, name = graph.inputs[found], annotated.name(found)
                    if is_taken_as_data(vertex.op, value, weight, name):
                        found = learned_input(found, vertex)
                if isinstance(found, Vertex):
                    taken = vertex.preds.setdefault(found, [])
                    taken += [reaching(value, vertex.origin)] if value in views else []
                elif found not in vertex.inputs:
                    vertex.inputs.append(found)
        vertices.append(vertex)
        return vertex

    for position, value in enumerate(graph.inputs):
        if is_constant(graph, value) and not plumbing:
            continue
        views[value] = ViewChain(value, Source())
        if value in graph.weights:
            behind[value] = (position,)
        else:
            name = annotated.name(position)
            vertex = Vertex(
                "input", None, name, value.type, inputs=[position], path=f"input:{name}"
            )
            behind[value] = (add(vertex, ()),)
    owners: list[Vertex | None] = []
    for position, (op, used) in enumerate(zip(graph.ops, operands, strict=True)):
        source, is_hidden = op.source, hidden[position]
        if is_hidden:
            found = behind.get(used[0], ()) if used else ()
            if used[1:]:
                found = tuple(dict.fromkeys(x for value in used for x in behind.get(value, ())))
            if is_in_linear(op, "add") and (matmul := _reshaped_vertex(source, found[:1])):
                matmul.inputs += (x for x in found if isinstance(x, int))
                found = (matmul,)
            if position in removed:  # its weights go with it
                data = [x for x in found if isinstance(x, Vertex)]
                found = _without_skips(data) if base_name(op.name) == "add" else tuple(data)
            owners.append(None if position in removed else _reshaped_vertex(source, found))
        else:
            type = op.results[0].type if op.results else None
            vertex = Vertex("op", op, op.name, type, origin=source, scopes=source.scopes)
            found = (add(vertex, used),)
            owners.append(vertex)
            vertex.ops, vertex.path = [position], annotated.op_paths[position]
        viewed = next(
            (reaching(x, source) for x in used if x in views and behind[x] == found), None
        )
        for result in op.results:
            behind[result] = found
            if not is_hidden or viewed:
                views[result] = ViewChain(result, source, viewed if is_hidden else None)
                if viewed and views[result].restores_batch:
                    batched[viewed.value] = views[result]
    for position, name in _shown_outputs(annotated, views).items():
        value = graph.outputs[position]
        add(Vertex("output", None, name, value.type, path=f"output:{name}"), [value])
    for vertex, value in back_edges:
        vertex.carried.update((x, None) for x in behind.get(value, ()) if isinstance(x, Vertex))
    _assign_hidden_ops(graph, operands, hidden, owners)
    return _with_unshown_weights(annotated, vertices)


def _without_skips(sources: list[Vertex]) -> tuple[Vertex, ...]:
    """Drops a hidden sum's residual source, or each block would be joined to all before it."""
    earlier: dict[Vertex, None] = {}
    queue = list(sources) if sources[1:] else []
    for vertex in itertools.islice(queue, _MAX_SKIP):
        queue += [x for x in vertex.preds if x not in earlier]
        earlier |= dict.fromkeys(vertex.preds)
    return tuple(x for x in sources if x not in earlier)


def _shown_outputs(annotated: AnnotatedGraph, views: Mapping[Value, ViewChain]) -> dict[int, str]:
    """Returns the names of the outputs to show, by position. A lazy step returns every live tensor,
    so unnamed gradients and optimizer state are left out if the update is shown."""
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


def _reshaped_vertex(source: Source, behind: tuple[Vertex | int, ...]) -> Vertex | None:
    """Returns the vertex of the same layer or line whose result an op reshapes, as in `linear`."""
    vertex, scopes = behind[0] if len(behind) == 1 else None, source.scopes
    if not isinstance(vertex, Vertex) or vertex.op is None or vertex.scopes != scopes:
        return None
    return vertex if (scopes and is_layer(scopes[-1].kind)) or vertex.origin == source else None


def _assign_hidden_ops(
    graph: Graph,
    operands: Sequence[tuple[Value, ...]],
    hidden: Sequence[bool],
    owners: list[Vertex | None],
) -> None:
    """Assigns each hidden op to a vertex, so that its cost and handle are in the figure. That is
    its reader, unless a neighbour shares more of its modules."""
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
    """Adds an input for each renamed weight that only plumbing reads, so that its name shows."""
    if not annotated.renamed:
        return vertices
    shown = {position for vertex in vertices for position in vertex.inputs}
    lone = [
        Vertex("input", None, name, value.type, inputs=[position], path=f"input:{name}")
        for position, value in enumerate(annotated.graph.inputs)
        if value in annotated.renamed and position not in shown
        for name in [annotated.name(position)]
    ]
    return lone + vertices


def chosen_names(annotated: AnnotatedGraph) -> set[int]:
    """Returns the positions of the weights that a person named, not their module's path."""
    graph = annotated.graph

    @functools.cache
    def roots() -> set[str]:
        return {x.partition(".")[0] for x in {op.source.module for op in graph.ops}} - {""}

    def is_plain(name: str) -> bool:
        if name.endswith((".weight", ".bias")):  # if tied, named after a module that never ran
            return True
        is_path = "." in name and (not roots() or name.partition(".")[0] in roots())
        return is_path or bool(_UNNAMED.fullmatch(name) or NUMBERED.fullmatch(name))

    return {
        position
        for position, value in enumerate(graph.inputs)
        if value in graph.weights
        if value in annotated.renamed or not is_plain(annotated.name(position))
    }
