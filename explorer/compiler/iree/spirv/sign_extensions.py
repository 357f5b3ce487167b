"""Hides sign extensions from a driver that gets them wrong.

Mesa 22.3 narrows the comparison of a sign-extended integer with a constant, and finds `0 >= 1`.
"""

from __future__ import annotations

from typing import Any

from explorer.compiler.iree.spirv.kernels import SpirvKernel, build, constant, replace
from explorer.compiler.mlir_tools import bindings
from explorer.target.gpus import Gpu


def hide(kernel: SpirvKernel, gpu: Gpu) -> None:
    """Rewrites each widening as (zero_extend(x) ^ sign) - sign."""
    for op in kernel.ops("spirv.SConvert"):
        (narrow,), wide = op.operands, op.result.type
        if _bits(wide) > _bits(narrow.type):
            with bindings().InsertionPoint(op), op.location:
                sign = constant(wide, 2 ** (_bits(narrow.type) - 1))
                unsigned = build("spirv.UConvert", wide, narrow)
                biased = build("spirv.BitwiseXor", wide, unsigned, sign)
                replace(op, build("spirv.ISub", wide, biased, sign))


def _bits(type: Any) -> int:
    return getattr(type, "element_type", type).width
