"""Prints an op with regions, as the torch dialect's own `If` and `Loop`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from explorer.graph import Graph, Op
from explorer.lowering import syntax
from explorer.lowering.operands import Operands
from explorer.recording.ops.control_flow import COND

_ENDLESS = 2**63 - 1  # as a count of turns, it makes a while loop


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
    (test, turn), start, captured = op.regions, given[: len(results)], given[len(results) :]
    first, (turns, _) = truth(*inline(test, given)), operands.of(_ENDLESS)
    body.append(f"{defines}torch.prim.Loop {turns}, {first}, init({', '.join(start)}) {{")
    counter, *carried = operands.new_ids(1 + len(results))
    typed = (
        f"{id}: {syntax.torch_type(x.type)}" for id, x in zip(carried, op.results, strict=True)
    )
    body.append(f"^bb0({counter}: !torch.int, {', '.join(typed)}):")
    with operands.block():
        new = inline(turn, [*carried, *captured])
        again = truth(*inline(test, [*new, *captured]))
        body.append(f"torch.prim.Loop.condition {again}, iter({', '.join(new)} : {types})")
    body.append(f"}} : (!torch.int, !torch.bool, {types}) -> ({types}){own_location}")
    return results
