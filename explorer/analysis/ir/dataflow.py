"""A stage as a graph: the ops that compute or move data, in all of a program's parts or in some
of its functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from explorer.analysis.ir.def_use import DefUse, value_for
from explorer.analysis.ir.program_ir import ProgramIr, SegmentIr
from explorer.analysis.ir.region_reader import RegionReader
from explorer.analysis.ir.stage_text import StageText
from explorer.compiler.listing import Entry, Listing
from explorer.graph import Graph, Op, Value


def of_program(program: ProgramIr, listings: Sequence[Listing], linked: StageText) -> Graph:
    """Returns a program's graph at a stage. `linked` is made from the segments' `listings`."""
    ops: list[Op] = []
    computed: dict[Value, Value] = {}  # what stands for each output of a segment
    texts = iter(listings)
    for part in program.parts:
        if not isinstance(part, SegmentIr):
            for op in part.ops:
                operands = tuple(computed.get(x, x) for x in op.operands)
                ops.append(replace(linked.entries[op], args=operands, results=op.results))
        elif function := next(texts).function(part.function):
            chains = DefUse(program, linked, function)
            given = [(computed.get(x, x),) for x in part.graph.inputs]
            chains.held.update(zip(chains.arguments(function), given, strict=False))
            returned = RegionReader(chains, {}).function_body(function)
            pairs = zip(part.graph.outputs, returned, strict=False)
            computed.update((output, values[0]) for output, values in pairs if values)
            ops += chains.ops
    outputs = [computed.get(x, x) for x in program.outputs]
    return _closed(ops, outputs, program.names, program.weights)


def of_functions(
    program: ProgramIr, functions: Mapping[str, tuple[int, Entry]], linked: StageText
) -> Graph:
    """Returns the graph of functions, each given with its segment's number. If there are several,
    each gets a frame."""
    ops: list[Op] = []
    for name, (number, function) in functions.items():
        chains, segment = DefUse(program, linked, function), program.segments[number]
        reader = RegionReader(chains, _siblings(function))
        if len(functions) > 1:
            reader.add_definition(function, name)
            ops += chains.ops
            continue
        is_entry = function.symbol.removesuffix("$async") == segment.function
        known, names = segment.graph.inputs if is_entry else (), {}
        for index, (argument, spelled) in enumerate(chains.arguments(function).items()):
            if index < len(known) or not str(argument.type).startswith("!hal.fence"):
                value = known[index] if index < len(known) else value_for(argument)
                chains.held[argument], names[value] = (value,), program.names.get(value, spelled)
        returned = reader.function_body(function)
        buffers = chains.arguments(function).items()
        written = {
            values[0]: f"{name}, written" for x, name in buffers if (values := chains.memory.get(x))
        }
        outputs = [*(x for values in returned for x in values[:1]), *written]
        graph = _closed(chains.ops, outputs, names, program.weights.intersection(names))
        return replace(graph, names={**graph.names, **written})
    return _closed(ops, (), {}, frozenset())


def _siblings(function: Entry) -> dict[str, Entry]:
    """Returns the functions that this one can call."""
    around = function.parent.children if function.parent else function.children
    return {x.symbol: x for x in around if x.has_body and "function_type" in x.operation.attributes}


def _closed(
    ops: Sequence[Op],
    outputs: Sequence[Value],
    names: Mapping[Value, str],
    weights: frozenset[Value],
) -> Graph:
    """Returns a graph whose inputs are all the values that the ops use and do not make."""
    made = {result for op in ops for result in op.results}
    used = [*(operand for op in ops for operand in op.operands), *outputs]
    inputs = tuple(x for x in dict.fromkeys([*names, *used]) if x not in made)
    named = {x: names.get(x, f"input{index}") for index, x in enumerate(inputs)}
    return Graph(inputs, tuple(ops), tuple(outputs), named, frozenset(weights))
