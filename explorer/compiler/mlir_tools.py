"""A build of MLIR: its parser, its printer and its passes. IREE has one, and upstream an older."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

from explorer.compiler import process


def bindings() -> Any:
    from iree.compiler import ir

    return ir


class MlirTools:
    """These are IREE's, whose bindings also hold what any other build has read."""

    owner = "IREE"

    def parse(self, text: str) -> Any:
        """In a context of its own, so that any thread can use the module."""
        context = bindings().Context(load_on_create_dialects=[])
        context.allow_unregistered_dialects = True
        context.enable_multithreading(False)
        return bindings().Module.parse(text, context)

    def printed(self, text: str, generic: bool = False) -> str:
        """Without locations; or with them, in the form that changes least between releases."""
        module = self.parse(text).operation
        return module.get_asm(print_generic_op_form=generic, enable_debug_info=generic)

    def run(self, text: str | bytes, pipeline: str = "", strict: bool = False) -> str:
        """The module, with locations, after the passes. Raises `process.Failed`.

        Unless it is `strict`, it takes generic ops of dialects that it does not know.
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


class MlirModule(NamedTuple):
    text: str  # valid, and with locations
    tools: MlirTools = IREE  # in whose syntax it is

    @property
    def suits_iree(self) -> bool:
        """IREE compiles only tensors, and only in its own syntax. Its programs cannot print."""
        return self.tools is IREE and not re.search(r"memref<|vector\.print|@print[A-Z]", self.text)

    @property
    def is_onnx(self) -> bool:
        return 'torch.operator "onnx.' in self.text

    def parse(self) -> Any:
        return self.tools.parse(self.text)

    def printed(self, generic: bool = False) -> str:
        return self.tools.printed(self.text, generic)


EMPTY = MlirModule("func.func @empty() { return }")
