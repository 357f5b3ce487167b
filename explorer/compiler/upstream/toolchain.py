"""The textbook route: linalg, buffers, loops and the LLVM dialect, by upstream MLIR's passes."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence

from explorer.compiler import process
from explorer.compiler.iree import pass_dumps
from explorer.compiler.mlir_tools import IREE, MlirModule
from explorer.compiler.passes import Pass
from explorer.compiler.toolchain import (
    LINALG_PURPOSE,
    SCHEDULED,
    START,
    AppliedStep,
    BinaryFormat,
    Dumps,
    Job,
    StageSpec,
    Toolchain,
)
from explorer.compiler.upstream import client, dialects, machine_code, schedules
from explorer.compiler.upstream.worker import engine
from explorer.lowering.schedules.schedule import Placed
from explorer.target import Target

_REVISION = "6"  # of what `compile` does besides its passes, for the cache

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
    "one-shot-bufferize{bufferize-function-boundaries allow-return-allocs-from-loops "
    "function-boundary-type-conversion=identity-layout-map}"
)
# These run only where the IR has what they are for.
_FOR_AFFINE = ("func.func(lower-affine)",)
_FOR_VECTORS = (
    "func.func(lower-vector-multi-reduction{lowering-strategy=inner-reduction},lower-vector-mask)",
    "convert-vector-to-scf{full-unroll=true}",
    "fold-memref-alias-ops",
    "func.func(canonicalize)",
)
_FOR_THREADS = (
    *("scf-forall-to-parallel", "convert-scf-to-openmp"),
    *("convert-vector-to-llvm{}", "finalize-memref-to-llvm{}"),  # before a region has many blocks
    "convert-openmp-to-llvm",
)
_PASSES = {
    "bufferized": (
        *_FOR_AFFINE,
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
        *_FOR_VECTORS,
        "convert-vector-to-scf",
        *_FOR_THREADS[:2],
        "expand-strided-metadata",
        "lower-affine",
        *_FOR_THREADS[2:4],
        "convert-scf-to-cf",
        "convert-math-to-funcs",
        "convert-math-to-llvm",
        "convert-math-to-libm",
        "arith-expand",
        "convert-vector-to-llvm",
        "finalize-memref-to-llvm",
        "convert-func-to-llvm",
        "convert-to-llvm",
        *_FOR_THREADS[4:],
        "reconcile-unrealized-casts",
    ),
}


class Upstream(Toolchain):
    package, tools = "mlir-python-bindings", client.UPSTREAM
    phases = (START, "linalg", SCHEDULED.phase, *_PASSES)
    linalg_phase, codegen_phase, binary_format = "linalg", "llvm", BinaryFormat.LLVM_DIALECT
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
            "The loops as blocks of LLVM's instructions, still in MLIR.", has_dataflow=False,
        ),
        StageSpec(
            "llvm-ir", "llvm", "llvm", "LLVM's own IR, after its optimizations.",
            "llvm", has_dataflow=False, suffix=".ll",
        ),
        StageSpec(
            "asm", "llvm-ir", "llvm", "The machine code that the processor runs.",
            "asm", has_dataflow=False, suffix=".s",
        ),
    )  # fmt: skip

    def identity(self, job: Job) -> Sequence[str]:
        passes = (x for phase in _PASSES for x in _passes_to(phase, job))
        versions = process.iree_version(), client.version(), _REVISION
        return *versions, job.first, *job.target.user_flags, *_TO_LINALG, *passes

    def compile(self, job: Job) -> tuple[bytes, Dumps]:
        texts, text = {}, job.module.text
        if job.first == START:
            text = texts["linalg"] = self.to_linalg(job).text
        if _DECLARATION.search(text):
            text = client.ask("with_c_interfaces", text)
        remaining = [phase for phase in self._between(job, "llvm") if phase in _PASSES]
        pipelines = [",".join(_passes_to(phase, job, text)) for phase in remaining]
        texts |= dict(zip(remaining, client.ask("run_passes", text, pipelines, True), strict=True))
        head = f"{engine.LEVEL}{_level(job)}\n" if job.target.user_flags else ""
        client.ask("link", binary := head + texts.get("llvm", text))
        return binary.encode(), {x: texts[x].encode() for x in texts}

    def to_linalg(self, job: Job) -> MlirModule:
        text = dialects.to_upstream(IREE.run(job.module.text, ",".join(_to_linalg(job))))
        return MlirModule(text, self.tools)

    def schedule(self, placed: Placed, module: MlirModule, target: Target) -> list[AppliedStep]:
        return schedules.applied(placed, module)

    def known_flags(self) -> Mapping[str, str]:
        return {f"O{level}": "" for level in range(4)}

    def machine_code(self, job: Job) -> Dumps:
        return machine_code.of(job.module.text, _level(job))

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
        text = job.module.text
        if passes := [x for y in phases if y in _PASSES for x in _passes_to(y, job, text, False)]:
            steps.append(["mlir-opt", _flag(passes)])
        steps += machine_code.commands(_level(job), stage.suffix if stage else "")
        return " | ".join(map(shlex.join, [["cat", file], *steps]))

    def first_phase(self, module: MlirModule, phase: str) -> str:
        return "linalg" if phase == START and not module.suits_iree else phase

    def _between(self, job: Job, last: str) -> Sequence[str]:
        return self.phases[self.phases.index(job.first) + 1 : self.phases.index(last) + 1]


def _to_linalg(job: Job) -> Sequence[str]:
    return (*_FROM_ONNX, *_TO_LINALG) if job.module.is_onnx else _TO_LINALG


def _level(job: Job) -> int:
    return int(job.target.user_flags[-1][3]) if job.target.user_flags else 2


def _passes_to(phase: str, job: Job, text: str = "", is_upstream: bool = True) -> list[str]:
    """Returns the passes of a phase, less those that the `text` has no need for."""
    on_tensors = not (text and is_upstream) or re.search(r"tensor<|bufferization\.(?!writ)", text)
    if phase == "bufferized" and not on_tensors:
        return []
    skipped = {"fuse": "--fuse" not in job.flags, "deallocation": "memref.dealloc" in text}
    skipped["c-wrappers"] = bool(_DECLARATION.search(text))
    needs = {"affine.for": _FOR_AFFINE, "vector.": _FOR_VECTORS, "scf.forall": _FOR_THREADS}
    idle = {x for word, passes in needs.items() if word not in text for x in passes}
    return [
        x
        for x in _PASSES[phase]
        if x not in idle and not any(skip and word in x for word, skip in skipped.items())
    ]


def _flag(passes: Sequence[str]) -> str:
    return f"--pass-pipeline=builtin.module({','.join(passes)})"


TOOLCHAIN = Upstream()
