"""Tells which kernels may run for so long that their user will want to stop them."""

from __future__ import annotations

import math

from explorer.language.ir import KernelBlock, KernelIr, KernelValue

_MOST_STEPS = 2**36  # ops run by all threads together: tens of seconds on one core


def may_not_end(kernel: KernelIr) -> bool:
    """Returns whether a checked kernel has a `while` loop, or may take very many steps.

    A count that follows only from dynamic sizes is taken to be small, as it is for any other op.
    """
    sized, loaded = set[KernelValue](), set[KernelValue]()
    for op in (*kernel.launch.walk(), *kernel.body.walk()):
        made = [*op.results, *(x for block in op.blocks for x in block.arguments)]
        if op.name == "size" or not sized.isdisjoint(op.operands):
            sized.update(made)
        if (op.contains("load") and op.name != "for") or not loaded.isdisjoint(op.operands):
            loaded.update(made)
        elif op.name == "for":  # its counter is known, and what it carries is not
            loaded.update(x for x in made if x is not op.blocks[0].arguments[0])

    def count(stop: KernelValue, low: int = 0, step: int = 1) -> float:
        is_sized = stop in sized and stop not in loaded
        return 1 if is_sized else max((stop.bounds[1] - low) / step, 1)

    def steps(block: KernelBlock) -> float:
        total = 1.0
        for op in block.ops:
            trips = math.inf if op.name == "while" else 1
            if op.name == "for":
                start, stop = op.operands[:2]
                low = 0 if start in sized and start not in loaded else start.bounds[0]
                trips = count(stop, low, op.attributes["step"])
            total += trips * max(map(steps, op.blocks), default=1)
        return total

    threads = math.prod(kernel.workgroup) * math.prod(map(count, kernel.launch.yields))
    return kernel.is_checked and threads * steps(kernel.body) > _MOST_STEPS
