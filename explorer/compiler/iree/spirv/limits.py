"""Holds SPIR-V kernels to the limits of their device, which IREE does not."""

from __future__ import annotations

import math
from typing import Any

from explorer.compiler import process
from explorer.compiler.iree.spirv.kernels import (
    BRANCH,
    LOAD,
    LOOP,
    SpirvKernel,
    array_of,
    build,
    build_if,
    constant,
    constant_of,
    is_builtin,
    made_by,
    ops_of,
)
from explorer.compiler.mlir_tools import bindings
from explorer.target.gpus import Gpu


def fold_workgroups(kernel: SpirvKernel, gpu: Gpu) -> None:
    """Folds a launch that is too long into several rows.

    IREE launches all workgroups in one row, and shortens only a row of dynamic length.
    """
    launch = ops_of(kernel.export.regions[0].blocks[0])[-1]
    count, *others = map(constant_of, launch.operands)
    if count is None or count <= gpu.launch_limits[0]:
        return
    if others != [1, 1] or kernel.loads_of("NumWorkgroups"):
        raise process.Failed(f"error: {kernel.name} has more workgroups than the device allows")
    ir, rows = bindings(), math.ceil(count / gpu.launch_limits[0])
    columns, index = math.ceil(count / rows), ir.IndexType.get()
    with ir.InsertionPoint(launch), launch.location:
        for axis, size in enumerate((columns, rows)):
            value = ir.IntegerAttr.get(index, size)
            launch.operands[axis] = build("arith.constant", index, value=value)
    for id in kernel.loads_of("WorkgroupId"):
        _unfold(id.owner.operation, count, columns)


def _unfold(load: Any, count: int, columns: int) -> None:
    """Gives the load's users the position in the long row. Spare workgroups return at once."""
    ir, vector = bindings(), load.result.type
    i32 = vector.element_type
    with ir.InsertionPoint(load), load.location:
        id = build(LOAD, vector, load.operands[0])
        x, y = (build("spirv.CompositeExtract", i32, id, indices=array_of([n])) for n in (0, 1))
        position = build("spirv.IAdd", i32, build("spirv.IMul", i32, y, constant(i32, columns)), x)
        truth, end = ir.IntegerType.get_signless(1), constant(i32, count)
        build_if(build("spirv.UGreaterThanEqual", truth, position, end), returns=True)
        zero = constant(i32, 0)
        load.result.replace_all_uses_with(
            build("spirv.CompositeConstruct", vector, position, zero, zero)
        )
    load.erase()


def require_short_loops(kernel: SpirvKernel, gpu: Gpu) -> None:
    """Refuses a kernel whose loops may take more iterations than the driver lets them."""
    iterations, limit = _iterations_in(kernel.function), gpu.max_loop_turns
    if limit and iterations >= limit:
        needed = "a dynamic number" if iterations == math.inf else f"{iterations:,.0f}"
        raise process.Failed(
            f"error: this driver ends a kernel's loops after {limit:,} iterations, and it may "
            f"need {needed}; a newer Mesa has no such limit"
        )


def _iterations_in(op: Any) -> float:
    """Bounds one thread's iterations from above. A loop that cannot be analysed is infinite."""
    children = (x for region in op.regions for block in region for x in ops_of(block))
    inner = sum(map(_iterations_in, children))
    # The test that leaves a loop counts too.
    return (_trip_count(op) + 1) * (inner + 1) if op.name == LOOP else inner


def _trip_count(loop: Any) -> float:
    _, header, *_, latch, _ = loop.regions[0].blocks
    test = made_by(ops_of(header)[-1].operands[0], "spirv.SLessThan", "spirv.ULessThan")
    back = ops_of(latch)[-1]
    if test is None or back.name != BRANCH or not len(back.operands):
        return math.inf
    increment = made_by(back.operands[0], "spirv.IAdd")
    if increment is None or increment.operands[0] != test.operands[0]:
        return math.inf
    step, end = increment.operands[1], _upper_bound(test.operands[1])
    if _counts_workgroups(step):
        return 1  # there are as many workgroups as it has steps
    if (size := constant_of(step)) is None or size < 1 or end == math.inf:
        return math.inf
    return math.ceil(end / size)


def _upper_bound(value: Any) -> float:
    if (op := made_by(value, "spirv.GL.SMin", "spirv.GL.UMin")) is not None:
        return min(map(_upper_bound, op.operands))
    if (op := made_by(value, "spirv.Select")) is not None:
        return max(map(_upper_bound, op.operands[1:]))
    return math.inf if (number := constant_of(value)) is None or number < 0 else number


def _counts_workgroups(value: Any) -> bool:
    if (op := made_by(value, LOAD)) is not None:
        return is_builtin(op.operands[0], "NumWorkgroups")
    op = made_by(value, "spirv.IMul", "spirv.CompositeExtract")
    return op is not None and any(map(_counts_workgroups, op.operands))
