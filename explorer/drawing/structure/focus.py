"""One module of a graph, as if it were the whole."""

from collections.abc import Mapping, Sequence

from explorer.drawing.structure.vertices import Vertex
from explorer.graph import Argument, Value


def focused(
    vertices: Sequence[Vertex], path: str, arguments: Mapping[Value, Argument]
) -> list[Vertex]:
    """The vertices inside a module, with an input or an output for each edge that leaves it."""
    inside: dict[Vertex, None] = {}
    for vertex in vertices:
        for level, scope in enumerate(vertex.scopes):
            if f"{scope.path}.".startswith(f"{path}."):
                inside[vertex], vertex.scopes = None, vertex.scopes[level:]
                break
    inputs: dict[Vertex, Vertex] = {}
    for vertex in inside:
        for source in vertex.sources:
            if source not in inside and source not in inputs:
                inputs[source] = _input(vertex, source, arguments)
    outside = (vertex for vertex in vertices if vertex not in inside)
    read = {x: views for vertex in outside for x, views in vertex.sources.items() if x in inside}
    outputs = [Vertex("output", None, "", x.type, {x: views[:1]}) for x, views in read.items()]
    for vertex in inside:
        vertex.sources = {
            inputs.get(x, x): [] if x in inputs else views for x, views in vertex.sources.items()
        }
    for ends in (list(inputs.values()), outputs):
        for number, end in enumerate(ends):
            end.name = end.name or (end.kind if len(ends) == 1 else f"{end.kind} {number}")
    return [*inputs.values(), *inside, *outputs]


def _input(vertex: Vertex, source: Vertex, arguments: Mapping[Value, Argument]) -> Vertex:
    """For the tensor from `source`, as it enters the outermost module of `vertex`."""
    views = [view for chain in vertex.sources[source][:1] for view in chain]
    passed = next((x.value for x in views if vertex.scopes[0] not in x.source.scopes), None)
    own_name, own_inputs = (source.name, source.inputs) if source.kind == "input" else ("", [])
    unnamed = Argument(own_name, passed.type if passed else source.type)
    name, type = next((arguments[x.value] for x in views if x.value in arguments), unnamed)
    return Vertex("input", None, name, type, inputs=own_inputs)
