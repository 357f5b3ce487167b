"""The textbook route: linalg, buffers, loops and the LLVM dialect, by upstream MLIR's passes."""

from __future__ import annotations

import functools
import importlib.util
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from explorer.compiler import portable, process
from explorer.compiler.upstream.client import ask

PHASES = ("start", "linalg", "bufferized", "loops", "llvm")
REMEDY = (
    "It needs upstream MLIR's Python bindings, which only conda-forge has: "
    "conda install -c conda-forge mlir-python-bindings=19"
)
_REVISION = "3"  # of what `lower` does besides its passes, for the cache
_ROUTE, _FUSE = "--upstream-mlir", "--fuse"

# Upstream has no torch dialect, so IREE's copy of torch-mlir takes this first step.
_FROM_TORCH = (
    *("torch-iree-set-strict-symbolic-shapes", "canonicalize", "torch-decompose-complex-ops"),
    *("canonicalize", "convert-torch-to-tensor", "convert-torch-to-linalg", "cse"),
    *("convert-torch-to-scf", "convert-torch-to-arith", "canonicalize"),
    *("resolve-shaped-type-result-dims", "cse"),
)
TO_LINALG = (
    f"func.func({','.join(_FROM_TORCH)})",
    *("inline", "symbol-dce", "torch-func-backend-type-conversion"),
    "func.func(canonicalize,torch-finalizing-backend-type-conversion)",
)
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


def is_chosen(flags: Sequence[str]) -> bool:
    return _ROUTE in flags


@functools.cache
def version() -> str:
    """Tells one installation from another. Empty if there is none."""
    spec = importlib.util.find_spec("mlir")
    folders = spec.submodule_search_locations if spec else None
    found = (x for folder in folders or () for x in Path(folder).glob("_mlir_libs/*PythonCAPI*"))
    return " ".join(sorted(path.name for path in found))


def identity(flags: Sequence[str]) -> list[str]:
    """What a cached result depends on, besides its text and flags."""
    passes = (x for phase in _PASSES for x in passes_to(phase, flags))
    return [version(), _REVISION, *TO_LINALG, *passes]


def passes_to(phase: str, flags: Sequence[str], text: str = "") -> list[str]:
    """A `text` that is on buffers already, or that frees its own, is left to manage them."""
    if phase == "bufferized" and text and not re.search(r"tensor<|bufferization\.(?!writ)", text):
        return []
    skipped = {"fuse": _FUSE not in flags, "deallocation": "memref.dealloc" in text}
    return [
        x for x in _PASSES[phase] if not any(skip and word in x for word, skip in skipped.items())
    ]


def lower(mlir: str, flags: Sequence[str], first: str) -> dict[str, str]:
    """The IR after each phase that follows `first`. Raises `process.Failed`."""
    texts = {}
    if first == "start":
        mlir = texts["linalg"] = portable.to_upstream(iree_opt(mlir, ",".join(TO_LINALG)))
    remaining = PHASES[max(PHASES.index(first), 1) + 1 :]
    pipelines = [",".join(passes_to(phase, flags, mlir)) for phase in remaining]
    return texts | dict(zip(remaining, ask("lower_and_link", mlir, pipelines), strict=True))


def command(file: str, flags: Sequence[str], first: str, last: str) -> str:
    phases = PHASES[PHASES.index(first) + 1 : PHASES.index(last) + 1]
    steps = [["iree-opt", ",".join(TO_LINALG)]] if "linalg" in phases else []
    if passes := [x for phase in phases if phase in _PASSES for x in passes_to(phase, flags)]:
        steps.append(["mlir-opt", ",".join(passes)])
    commands = [shlex.join([tool, f"--pass-pipeline=builtin.module({x})"]) for tool, x in steps]
    return " | ".join([shlex.join(["cat", file]), *commands])


def iree_opt(text: str, pipeline: str) -> str:
    """The module, with locations, after IREE's own `opt` tool has run the pipeline on it."""
    options = [f"--pass-pipeline=builtin.module({pipeline})", "--mlir-print-debuginfo"]
    quiet = "--mlir-print-op-on-diagnostic=false"
    return process.output_of([process.tool("iree-opt"), *options, quiet], text).decode()
