"""Prints modules, and runs passes on them."""

from __future__ import annotations

from collections.abc import Sequence


def run_passes(text: str | bytes, pipelines: Sequence[str], strict: bool = False) -> list[str]:
    """Returns the module, with locations, after each pipeline in turn."""
    from mlir import ir, passmanager

    with ir.Context() as context:
        context.allow_unregistered_dialects = not strict
        context.enable_multithreading(False)
        module = ir.Module.parse(text)
        texts = []
        for pipeline in pipelines:
            passmanager.PassManager.parse(f"builtin.module({pipeline})").run(module.operation)
            texts.append(module.operation.get_asm(enable_debug_info=True))
        return texts


def printed(text: str, generic: bool) -> str:
    """Prints without locations; or, if `generic`, with them, in the form every MLIR can read."""
    from mlir import ir

    with ir.Context() as context:
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(text)
        return module.operation.get_asm(print_generic_op_form=generic, enable_debug_info=generic)


def with_c_interfaces(text: str) -> str:
    """Acts as `llvm-request-c-wrappers`, but skips declarations such as `printF32`."""
    from mlir import ir

    with ir.Context():
        module = ir.Module.parse(text)
        for function in module.body.operations:
            if function.operation.name == "func.func" and function.regions[0].blocks:
                function.attributes["llvm.emit_c_interface"] = ir.UnitAttr.get()
        return module.operation.get_asm(enable_debug_info=True)
