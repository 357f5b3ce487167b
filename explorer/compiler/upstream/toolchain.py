"""The textbook route: linalg, buffers, loops and the LLVM dialect, by upstream MLIR's passes."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from explorer.compiler import process
from explorer.compiler.iree import pass_dumps
from explorer.compiler.mlir_tools import IREE, MlirModule
from explorer.compiler.passes import Pass
from explorer.compiler.toolchain import LINALG_PURPOSE, START, Dumps, Job, StageSpec, Toolchain
from explorer.compiler.upstream import client, dialects

_REVISION = "4"  # of what `compile` does besides its passes, for the cache

# Upstream has no torch dialect, so IREE's copy of torch-mlir takes this first step.
_FROM_TORCH = (
    *("torch-iree-set-strict-symbolic-shapes", "canonicalize", "torch-decompose-complex-ops"),
    *("canonicalize", "convert-torch-to-tensor", "convert-torch-to-linalg", "cse"),
    *("convert-torch-to-scf", "convert-torch-to-arith", "canonicalize"),
    *("resolve-shaped-type-result-dims", "cse"),
)
_TO_LINALG = (
    f"func.func({','.join(_FROM_TORCH)})",
    *("inline", "symbol-dce", "torch-func-backend-type-conversion"),
    "func.func(canonicalize,torch-finalizing-backend-type-conversion)",
)
_FROM_ONNX = ("torch-onnx-to-torch-backend-pipeline",)
_DECLARATION = re.compile(r"func\.func private @.*[^{\n]$", re.M)
_BUFFERIZE = (
    "one-shot-bufferize{bufferize-function-boundaries "
    "function-boundary-type-conversion=identity-layout-map}"
)
_PASSES = {
    "bufferized": (
        "convert-elementwise-to-linalg",
        "linalg-fuse-elementwise-ops",
        "convert-tensor-to-linalg",
        _BUFFERIZE,
        "canonicalize",
        "buffer-deallocation-pipeline",
        "convert-bufferization-to-memref",
    ),
    "loops": ("convert-linalg-to-loops", "canonicalize", "cse"),
    "llvm": (
        "func.func(llvm-request-c-wrappers)",
        "convert-vector-to-scf",
        "expand-strided-metadata",
        "lower-affine",
        "convert-scf-to-cf",
        "convert-math-to-funcs",
        "convert-math-to-llvm",
        "convert-math-to-libm",
        "arith-expand",
        "convert-vector-to-llvm",
        "finalize-memref-to-llvm",
        "convert-func-to-llvm",
        "convert-to-llvm",
        "reconcile-unrealized-casts",
    ),
}


class Upstream(Toolchain):
    package, tools = "mlir-python-bindings", client.UPSTREAM
    phases = (START, "linalg", *_PASSES)
    launch_stage = buffer_phase = "bufferized"
    stages = (
        StageSpec("linalg", "torch", "linalg", LINALG_PURPOSE),
        StageSpec(
            "bufferized", "linalg", "bufferized",
            "Tensors replaced by buffers, which are allocated, written in place and freed.",
        ),
        StageSpec(
            "loops", "bufferized", "loops", "Each linalg op spelled out as loops, loads and stores."
        ),
        StageSpec(
            "llvm", "loops", "llvm",
            "The kernels as LLVM's instructions, from which machine code is made.",
            has_dataflow=False,
        ),
    )  # fmt: skip

    def identity(self, job: Job) -> Sequence[str]:
        passes = (x for phase in _PASSES for x in _passes_to(phase, job))
        return process.iree_version(), client.version(), _REVISION, job.first, *_TO_LINALG, *passes

    def compile(self, job: Job) -> tuple[bytes, Dumps]:
        texts, text = {}, job.module.text
        if job.first == START:
            text = texts["linalg"] = dialects.to_upstream(IREE.run(text, ",".join(_to_linalg(job))))
        if _DECLARATION.search(text):
            text = client.ask("with_c_interfaces", text)
        remaining = [phase for phase in self._between(job, "llvm") if phase in _PASSES]
        pipelines = [",".join(_passes_to(phase, job, text)) for phase in remaining]
        texts |= dict(zip(remaining, client.ask("lower_and_link", text, pipelines), strict=True))
        return texts.get("llvm", text).encode(), {x: texts[x].encode() for x in texts}

    def passes(self, job: Job, last: str) -> list[Pass]:
        text = job.module.text
        if job.first == START:
            return pass_dumps.in_module([process.tool("iree-opt"), _flag(_to_linalg(job))], text)
        names = _passes_to(last, job, text)
        texts = list(map(self.tools.printed, [text, *client.ask("run_passes", text, names)]))
        steps = zip(names, texts, texts[1:], strict=False)
        return [Pass(name.partition("{")[0], [(a, b)]) for name, a, b in steps if a != b]

    def command(self, job: Job, file: str, stage: StageSpec | None) -> str:
        phases = self._between(job, stage.phase if stage else "llvm")
        steps = [["iree-opt", _flag(_to_linalg(job))]] if "linalg" in phases else []
        if passes := [x for phase in phases if phase in _PASSES for x in _passes_to(phase, job)]:
            steps.append(["mlir-opt", _flag(passes)])
        return " | ".join(map(shlex.join, [["cat", file], *steps]))

    def first_phase(self, module: MlirModule, phase: str) -> str:
        return "linalg" if phase == START and not module.suits_iree else phase

    def _between(self, job: Job, last: str) -> Sequence[str]:
        return self.phases[self.phases.index(job.first) + 1 : self.phases.index(last) + 1]


def _to_linalg(job: Job) -> Sequence[str]:
    return (*_FROM_ONNX, *_TO_LINALG) if job.module.is_onnx else _TO_LINALG


def _passes_to(phase: str, job: Job, text: str = "") -> list[str]:
    """A `text` that is on buffers already, or that frees its own, is left to manage them."""
    if phase == "bufferized" and text and not re.search(r"tensor<|bufferization\.(?!writ)", text):
        return []
    skipped = {"fuse": "--fuse" not in job.flags, "deallocation": "memref.dealloc" in text}
    skipped["c-wrappers"] = bool(_DECLARATION.search(text))
    return [
        x for x in _PASSES[phase] if not any(skip and word in x for word, skip in skipped.items())
    ]


def _flag(passes: Sequence[str]) -> str:
    return f"--pass-pipeline=builtin.module({','.join(passes)})"


TOOLCHAIN = Upstream()
