"""Runs scripts of the transform dialect."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any


def script_ops(script: str) -> list[tuple[str, int]]:
    """Returns the name and the line of each op in a transform script's main sequence."""
    from mlir import ir

    with ir.Context():
        module = ir.Module.parse(script)
        ops = [x.operation for x in _main_sequence(module).regions[0].blocks[0]][:-1]
        lines = (re.search(r":(\d+):\d+\)$", str(op.location)) for op in ops)
        return [(op.name, int(x[1]) if x else 0) for op, x in zip(ops, lines, strict=True)]


def transformed(text: str, scripts: Sequence[str], ops: int | None, tag: str) -> tuple[str, str]:
    """Applies the first `ops` of each script, and returns the module with and without locations.
    Attributes that begin with `tag` are removed. A match of nothing is an error."""
    from mlir import ir
    from mlir.dialects.transform import interpreter

    def finish(op: Any) -> Any:
        if op.name == "vector.multi_reduction" and op.parent.name == "vector.mask":
            masked.append(op)
        for name in [x.name for x in op.attributes if x.name.startswith(tag)]:
            del op.attributes[name]
        return ir.WalkResult.ADVANCE

    with ir.Context() as context:
        context.enable_multithreading(False)
        payload, masked = ir.Module.parse(text), list[Any]()
        for script in map(ir.Module.parse, scripts):
            sequence = _main_sequence(script)
            _cut_and_check(sequence, ops)
            interpreter.apply_named_sequence(payload.operation, sequence, sequence.parent)
        payload.operation.verify()
        payload.operation.walk(finish)
        for reduction in masked:
            _unmask_extremum(reduction)
        return payload.operation.get_asm(enable_debug_info=True), payload.operation.get_asm()


def _unmask_extremum(reduction: Any) -> None:
    """Pads a masked maximum or minimum with an infinity. MLIR 19 pads with finite values, and for a
    maximum with the least negative float."""
    from mlir import ir

    if not (kind := re.search(r"(max|min)(?:imum|num)f", str(reduction.attributes["kind"]))):
        return
    mask, source = reduction.parent, reduction.operands[0]
    with ir.InsertionPoint(mask), reduction.location:
        infinity = float("-inf" if kind[1] == "max" else "inf")
        each = ir.FloatAttr.get(source.type.element_type, infinity)
        value = {"value": ir.DenseElementsAttr.get_splat(source.type, each)}
        padding = ir.Operation.create("arith.constant", [source.type], attributes=value).result
        padded = ir.Operation.create(
            "arith.select", [source.type], [mask.operands[0], source, padding]
        )
    reduction.operands[0] = padded.result
    reduction.move_before(mask)
    mask.result.replace_all_uses_with(reduction.result)
    mask.erase()


def _main_sequence(module: Any) -> Any:
    queue = [x.operation for x in module.body]
    for op in queue:
        if op.name == "builtin.module":
            queue += [x.operation for x in op.regions[0].blocks[0]]
        elif op.name == "transform.sequence" or (
            op.name == "transform.named_sequence"
            and op.attributes["sym_name"].value == "__transform_main"
        ):
            return op
    raise ValueError("error: it has no transform.named_sequence @__transform_main")


def _cut_and_check(sequence: Any, count: int | None) -> None:
    from mlir import ir

    ops = [x.operation for x in sequence.regions[0].blocks[0]]
    count = len(ops) - 1 if count is None else count
    for op in reversed(ops[count:-1]):
        op.erase()
    kept = [*ops[:count], ops[-1]]
    for op, following in itertools.pairwise(kept):
        if op.name == "transform.structured.match":
            options = "{pass_through_empty_handle = false, overflow_result = 0}"
            attributes = {x.name: x.attr for x in ir.Attribute.parse(options)}
            with ir.InsertionPoint(following), op.location:
                ir.Operation.create(
                    "transform.split_handle", [op.result.type], [op.result], attributes
                )
