"""Prints an op with regions, as `torch.prim.If` or `scf.while`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from explorer.graph import Graph, Op
from explorer.lowering import syntax
from explorer.lowering.operands import Operands
from explorer.recording.ops.control_flow import COND


def print_regions(op: Op, operands: Operands, print_op: Callable[[Op], None]) -> list[str]:
    """Returns the ids of the results. The op's last line is left for it to link."""
    results = operands.new_ids(len(op.results))
    types = ", ".join(syntax.torch_type(x.type) for x in op.results)
    defines = f"{', '.join(results)} = " if results else ""
    given, body = [operands.ids[x] for x in op.operands], operands.body

    def inline(region: Graph, inputs: Sequence[str]) -> list[str]:
        operands.ids.update(zip(region.inputs, inputs, strict=True))
        for inner in region.ops:
            print_op(inner)
        return [operands.ids[x] for x in region.outputs]

    def truth(flag: str) -> str:
        location, operands.location = operands.location, own_location
        (id,) = operands.define(
            f"torch.aten.Bool.Tensor {flag} : !torch.vtensor<[],i1> -> !torch.bool"
        )
        operands.location = location
        return id

    own_location = operands.location
    if op.target is COND:
        heads = f"{defines}torch.prim.If {truth(given[0])} -> ({types}) {{", "} else {"
        for head, branch in zip(heads, op.regions, strict=True):
            body.append(head)
            with operands.block():
                ids = ", ".join(inline(branch, given[1:]))
                body.append(
                    f"torch.prim.If.yield {ids} : {types}" if ids else "torch.prim.If.yield"
                )
        body.append(f"}}{own_location}")
        return results
    # torch.prim.Loop would carry its condition too, and IREE's analysis of buffers then crashes.
    (test, iteration), count = op.regions, len(results)
    carried, captured = [x.type for x in op.results], given[count:]
    types = ", ".join(map(syntax.builtin_type, carried))

    def to_builtin(ids: Sequence[str]) -> list[str]:
        operands.location = own_location
        return list(map(operands.to_builtin, ids, carried))

    def from_builtin(ids: Sequence[str]) -> list[str]:
        operands.location = own_location
        return list(map(operands.from_builtin, ids, carried))

    start, tested = to_builtin(given[:count]), operands.new_ids(count)
    pairs = ", ".join(f"{id} = {first}" for id, first in zip(tested, start, strict=True))
    body.append(f"{defines}scf.while ({pairs}) : ({types}) -> ({types}) {{")
    with operands.block():
        goes_on = truth(*inline(test, [*from_builtin(tested), *captured]))
        operands.location = own_location
        (bit,) = operands.define(f"torch_c.to_i1 {goes_on}")
        body.append(f"scf.condition({bit}) {', '.join(tested)} : {types}")
    current = operands.new_ids(count)
    typed = (f"{id}: {syntax.builtin_type(x)}" for id, x in zip(current, carried, strict=True))
    body += ["} do {", f"^bb0({', '.join(typed)}):"]
    with operands.block():
        new = to_builtin(inline(iteration, [*from_builtin(current), *captured]))
        body.append(f"scf.yield {', '.join(new)} : {types}")
    body.append(f"}}{own_location}")
    return from_builtin(results)
