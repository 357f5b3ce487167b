"""Keeps i64 out of vectors, for a device on which IREE has to compute it in pairs of i32."""

from __future__ import annotations

from typing import Any

from explorer.compiler.iree.spirv.kernels import within
from explorer.compiler.mlir_tools import bindings

PHASE = "executable-configurations"  # each kernel has been given a pipeline, and is yet to take it

_ELEMENTWISE = ("linalg.generic", "linalg.index", "linalg.yield", "linalg.fill")


def unvectorize(module: Any) -> bool:
    """Returns whether any kernel changed. Only elementwise ones do, since their tiles mean the
    same to either pipeline."""
    from iree.compiler.dialects.iree_codegen import TranslationInfoAttr

    vectorize, distribute = (
        bindings().Attribute.parse(f"#iree_gpu.spirv_pipeline<{name}>")
        for name in ("BaseVectorize", "BaseDistribute")
    )
    is_changed = False
    for function in within(module.operation, "func.func"):
        if "translation_info" not in function.attributes:
            continue
        info, ops = TranslationInfoAttr(function.attributes["translation_info"]), within(function)
        if info.pass_pipeline == vectorize and any(map(_has_i64, ops)) and all(map(_is_plain, ops)):
            function.attributes["translation_info"] = TranslationInfoAttr.get(
                distribute, info.codegen_spec, info.workgroup_size
            )
            is_changed = True
    return is_changed


def _has_i64(op: Any) -> bool:
    i64 = bindings().IntegerType.get_signless(64)
    return any(getattr(x.type, "element_type", x.type) == i64 for x in op.results)


def _is_plain(op: Any) -> bool:
    """Returns whether the op could be part of an elementwise kernel."""
    if op.name != "linalg.generic":
        return op.name in _ELEMENTWISE or not op.name.startswith("linalg.")
    reduction = bindings().Attribute.parse("#linalg.iterator_type<reduction>")
    return reduction not in list(op.attributes["iterator_types"])
