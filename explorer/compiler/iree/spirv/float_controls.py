"""Holds the driver to IEEE arithmetic, as far as it allows.

By default Vulkan lets it assume that there are no infinities, NaNs, signed zeros or subnormals, and
rearrange sums as if floats were real numbers.
"""

from __future__ import annotations

import math
from typing import Any

from explorer.compiler.iree.spirv.kernels import (
    LOAD,
    SpirvKernel,
    array_of,
    build,
    constant,
    made_by,
    replace,
)
from explorer.compiler.mlir_tools import bindings
from explorer.target.gpus import Gpu


def avoid_zero_divisors(kernel: SpirvKernel, gpu: Gpu) -> None:
    """Computes x / +0 as x * inf. The driver may find a divisor to be constant where IREE does not,
    as by unrolling a loop, so this covers each one that is computed."""
    ir = bindings()
    for op in kernel.ops("spirv.FDiv"):
        (x, divisor), type = op.operands, op.result.type
        if made_by(divisor, LOAD) is not None or _is_nonzero_constant(divisor):
            continue
        with ir.InsertionPoint(op), op.location:
            truths, words = (_alike(type, ir.IntegerType.get_signless(n)) for n in (1, 32))
            single = _alike(type, ir.F32Type.get())
            narrow = divisor if type == single else build("spirv.FConvert", single, divisor)
            bits = build("spirv.Bitcast", words, narrow)
            is_zero = build("spirv.IEqual", truths, bits, constant(words, 0))
            if type != single:  # a tiny f64 is zero in f32
                is_exact = build("spirv.FOrdEqual", truths, divisor, constant(type, 0.0))
                is_zero = build("spirv.LogicalAnd", truths, is_zero, is_exact)
            infinite = build("spirv.FMul", type, x, constant(type, math.inf))
            quotient = build("spirv.FDiv", type, x, divisor)
            replace(op, build("spirv.Select", type, is_zero, infinite, quotient))


def _is_nonzero_constant(value: Any) -> bool:
    if (op := made_by(value, "spirv.Constant")) is None:
        return False
    number = op.attributes["value"]
    if isinstance(number, bindings().DenseElementsAttr):
        return number.is_splat and number.get_splat_value().value != 0
    return number.value != 0


def _alike(type: Any, element: Any) -> Any:
    """Returns the scalar or vector type of the same shape that has this element."""
    vector = bindings().VectorType
    return vector.get(type.shape, element) if isinstance(type, vector) else element


def request(kernel: SpirvKernel, gpu: Gpu) -> None:
    _forbid_algebra(kernel)
    if gpu.float_controls:
        _add_execution_modes(kernel, gpu)


def _forbid_algebra(kernel: SpirvKernel) -> None:
    """Marks arithmetic NoContraction, except where a multiply and an add may be fused."""
    fusible = set()
    for product in kernel.ops("spirv.FMul"):
        users = [use.owner.operation for use in product.result.uses]
        if all(user.name == "spirv.FAdd" for user in users):
            fusible.update([product, *users])
    for op in kernel.ops("spirv.FAdd", "spirv.FSub", "spirv.FMul", "spirv.FDiv"):
        if op not in fusible:
            op.attributes["no_contraction"] = bindings().UnitAttr.get()


def _add_execution_modes(kernel: SpirvKernel, gpu: Gpu) -> None:
    ir, module = bindings(), kernel.function.parent
    with ir.InsertionPoint(kernel.size_mode), kernel.size_mode.location:
        for mode, bits in gpu.float_controls:
            build(
                "spirv.ExecutionMode",
                None,
                fn=kernel.size_mode.attributes["fn"],
                execution_mode=ir.Attribute.parse(f"#spirv.execution_mode<{mode}>"),
                values=array_of([bits]),
            )
    # The bindings have no class for #spirv.vce<version, [capabilities], [extensions]>.
    version, *lists = str(module.attributes["vce_triple"]).removesuffix(">").split(", [")
    capabilities, extensions = ({*x.removesuffix("]").split(", ")} - {""} for x in lists)
    capabilities.update(mode for mode, _ in gpu.float_controls)
    extensions.add("SPV_KHR_float_controls")
    listed = ", ".join(f"[{', '.join(sorted(x))}]" for x in (capabilities, extensions))
    module.attributes["vce_triple"] = ir.Attribute.parse(f"{version}, {listed}>")
