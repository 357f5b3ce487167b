"""A build of MLIR: its parser, printer and passes. IREE has one, and upstream an older one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from explorer.compiler import process


def bindings() -> Any:
    from iree.compiler import ir

    return ir


class MlirTools:
    """IREE's build of MLIR, whose bindings also hold the IR that any other build has read."""

    owner = "IREE"

    def parse(self, text: str) -> Any:
        """Parses in a new context, so that any thread can use the module."""
        context = bindings().Context(load_on_create_dialects=[])
        context.allow_unregistered_dialects = True
        context.enable_multithreading(False)
        return bindings().Module.parse(text, context)

    def printed(self, text: str, generic: bool = False) -> str:
        """Prints without locations; or, if `generic`, in the generic form with locations."""
        module = self.parse(text).operation
        return module.get_asm(print_generic_op_form=generic, enable_debug_info=generic)

    def run(self, text: str | bytes, pipeline: str = "", strict: bool = False) -> str:
        """Runs a pipeline, and returns the module with locations. Raises `process.Failed`.

        Unless `strict`, generic ops of unregistered dialects are allowed.
        """
        options = [f"--pass-pipeline=builtin.module({pipeline})", "--mlir-print-debuginfo"]
        options += ["--mlir-print-op-on-diagnostic=false", "--mlir-print-assume-verified"]
        options += [] if strict else ["--allow-unregistered-dialect"]
        return process.output_of([process.tool("iree-opt"), *options], text).decode()

    @functools.cache  # noqa: B019 (each build is made once)
    def accepts(self, text: str, pipeline: str) -> bool:
        try:
            return bool(self.run(text, pipeline))
        except process.Failed:
            return False


IREE = MlirTools()


class ModuleContents(NamedTuple):
    """What a module holds outside its kernels, which decides how it is compiled and called."""

    ops: frozenset[str]
    symbols: frozenset[str]
    has_memrefs: bool
    has_torch_types: bool
    has_mutable_globals: bool

    @property
    def prints(self) -> bool:
        """Whether it has `vector.print`, or declares a runner utility such as `printMemrefF32`."""
        utilities = (x for x in self.symbols if x.startswith("print") and x[5:6].isupper())
        return "vector.print" in self.ops or any(utilities)


class MlirModule(NamedTuple):
    text: str  # valid, and with locations
    tools: MlirTools = IREE  # in whose syntax it is

    @property
    def contents(self) -> ModuleContents:
        return _contents(self)

    @property
    def suits_iree(self) -> bool:
        """Whether IREE can compile it: it is in IREE's syntax, on tensors, and prints nothing."""
        return self.tools is IREE and not (self.contents.has_memrefs or self.contents.prints)

    @property
    def is_onnx(self) -> bool:
        return 'torch.operator "onnx.' in self.text

    def parse(self) -> Any:
        return self.tools.parse(self.text)

    def printed(self, generic: bool = False) -> str:
        return self.tools.printed(self.text, generic)


@functools.lru_cache(maxsize=8)
def _contents(module: MlirModule) -> ModuleContents:
    ir, parsed = bindings(), module.parse()
    ops, symbols, types, mutable = set(), set(), set(), []

    def visit(op: Any) -> Any:
        name, attributes = op.name, op.attributes
        ops.add(name)
        types.update(op.results.types)
        if "sym_name" in attributes:
            symbols.add(attributes["sym_name"].value)
        if name in ("func.func", "util.func"):
            type = attributes["function_type"].value
            types.update((*type.inputs, *type.results))
        elif name in ("memref.global", "llvm.mlir.global"):
            mutable.append("constant" not in attributes)
        elif name.endswith(".global"):
            mutable.append("is_mutable" in attributes)
        return ir.WalkResult.SKIP if ".executable" in name else ir.WalkResult.ADVANCE

    walk(parsed.operation, visit)
    has_memrefs = any(isinstance(x, ir.MemRefType | ir.UnrankedMemRefType) for x in types)
    has_torch = any(str(x).startswith("!torch.") for x in types)  # these have no Python classes
    return ModuleContents(frozenset(ops), frozenset(symbols), has_memrefs, has_torch, any(mutable))


def walk(operation: Any, visit: Callable[[Any], Any]) -> None:
    """Visits an op and those in it, in pre-order. `visit` returns a `WalkResult`."""
    try:
        operation.walk(visit, bindings().WalkOrder.PRE_ORDER)
    except RuntimeError as error:  # the bindings wrap whatever is raised in `visit`, with its type
        if KeyboardInterrupt.__name__ in str(error):
            raise KeyboardInterrupt from None
        raise


EMPTY = MlirModule("func.func @empty() { return }")
