"""Extracts one module of a graph, for `focus=`."""

from collections.abc import Mapping, Sequence

from explorer.drawing.structure.vertices import Vertex, ViewChain
from explorer.graph import Argument, Source, Value


def focused(
    vertices: Sequence[Vertex], path: str, arguments: Mapping[Value, Argument]
) -> list[Vertex]:
    """Returns the module's vertices, with an input or output for each edge across its border."""
    inside: dict[Vertex, None] = {}
    for vertex in vertices:
        for level, scope in enumerate(vertex.scopes):
            if f"{scope.path}.".startswith(f"{path}."):
                inside[vertex], vertex.scopes = None, vertex.scopes[level:]
                break
    inputs: dict[Vertex, Vertex] = {}
    for vertex in inside:
        for source in vertex.preds:
            if source not in inside and source not in inputs:
                inputs[source] = _input(vertex, source, arguments)
    returned = {
        (source, view): None
        for vertex in vertices
        if vertex not in inside
        for source, chains in vertex.preds.items()
        if source in inside
        for view in [_returned(chain, path) for chain in chains] or [None]
    }
    outputs = [
        Vertex("output", None, "", x.type, {x: [view] if view else []}) for x, view in returned
    ]
    for vertex in inside:
        vertex.preds = {
            inputs.get(x, x): [_from_input(inputs[x], c, path) for c in chains]
            if x in inputs
            else chains
            for x, chains in vertex.preds.items()
        }
    for ends in (list(inputs.values()), outputs):
        for number, end in enumerate(ends):
            end.name = end.name or (end.kind if len(ends) == 1 else f"{end.kind} {number}")
            end.path = f"{end.kind}:{end.name}"
    return [*inputs.values(), *inside, *outputs]


def _is_inside(view: ViewChain, path: str) -> bool:
    return any(f"{scope.path}.".startswith(f"{path}.") for scope in view.source.scopes)


def _returned(chain: ViewChain, path: str) -> ViewChain | None:
    """Returns the tensor as the module hands it back, before any later view."""
    return next((view for view in chain if _is_inside(view, path)), None)


def _from_input(input: Vertex, chain: ViewChain, path: str) -> ViewChain:
    """Returns the views that the module takes of its input."""
    passed = next((x.value for x in chain if not _is_inside(x, path)), None)
    found = ViewChain(
        passed if passed and passed.type == input.type else Value(input.type), Source()
    )
    for view in reversed([x for x in chain if _is_inside(x, path)]):
        found = ViewChain(view.value, view.source, found)
    return found


def _input(vertex: Vertex, source: Vertex, arguments: Mapping[Value, Argument]) -> Vertex:
    """Returns an input for the tensor from `source`, as it enters `vertex`'s outermost module."""
    views = [view for chain in vertex.preds[source][:1] for view in chain]
    passed = next((x.value for x in views if vertex.scopes[0] not in x.source.scopes), None)
    own_name, own_inputs = (source.name, source.inputs) if source.kind == "input" else ("", [])
    unnamed = Argument(own_name, passed.type if passed else source.type)
    name, type = next((arguments[x.value] for x in views if x.value in arguments), unnamed)
    return Vertex("input", None, name, type, inputs=own_inputs)
