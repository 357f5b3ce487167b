"""Wraps a kernel's code in an IREE executable, once it is known to fit the target."""

from __future__ import annotations

import hashlib
import math
import re
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from explorer.graph.types import dtype_label
from explorer.language import ir
from explorer.language.codegen import threads
from explorer.language.codegen.accesses import STORED_AS, MemRef, Words
from explorer.language.codegen.body import STATUS_WORDS, BodyPrinter
from explorer.language.codegen.text import Register, Text
from explorer.language.frontend.specialization import refusal
from explorer.language.ir import KernelBlock, KernelBuffer, KernelIr, KernelOp
from explorer.target import Target

# An op's location is LINE_FILE:n:0, where n counts from 1 through the kernel's `stacks`.
LINE_FILE = "kernel"
STATUS_FILE = "status"  # in the location of the status's memref
COUNTS_ACCESSES = "explorer.counts_accesses"  # on a function whose bytes are those of every access
_STACK_BYTES = 120 * 1024  # IREE's workers have small stacks
_CPU_GRID = (2**15, 2**8, 2**8)  # IREE counts a launch's workgroups in 32 bits
_DEFAULT_LANES = 4


class KernelExecutable(NamedTuple):
    """It takes the inputs, the dynamic sizes, the results, and a status if there are checks."""

    symbol: str
    text: str
    # On a GPU it also takes a zero that IREE cannot fold, after the sizes. A memref's type must say
    # whether its offset is zero, which IREE would otherwise decide only as it packs the buffers.
    takes_start: bool


def executable(
    kernel: KernelIr, target: Target, label: str = "", attributes: Mapping[str, Any] | None = None,
    is_users: bool = False,
) -> KernelExecutable:  # fmt: skip
    """`label` goes into the symbol, and `attributes` on the function. A user's kernel has its lines
    as locations, and takes the same arguments on every target, so that a saved one can move."""
    lines = {stack: n for n, stack in enumerate(kernel.stacks, 1) if is_users}
    faults, gpu = [op.attributes["fault"] for op in kernel.checks], target.gpu_limits
    _require_runnable(kernel, target)
    kernel = threads.within_grid_limits(kernel, gpu.launch_limits if gpu else _CPU_GRID)
    kernel = kernel if gpu else threads.with_thread_loops(kernel)
    ir.without_dead_ops(kernel.body, set())
    _require_memory(kernel, target)

    def location_of(op: KernelOp) -> str:
        return f' loc("{LINE_FILE}":{lines[op.stack]}:0)' if op.stack in lines else ""

    lanes = 1 if gpu else target.registers.lanes if target.registers else _DEFAULT_LANES
    printer = BodyPrinter(Text(lanes, bool(gpu)), location_of)
    printer.checks = faults
    printer.text.opaque_zero = Register("%start", "index", 1) if gpu and is_users else None
    printer.ops(kernel.launch.ops)
    takes_start = bool(gpu) or is_users
    parameters = ", ".join(_declare_memory(kernel, printer, target, takes_start))
    printer.ops(kernel.body.ops)
    given = dict(attributes or {}) | ({COUNTS_ACCESSES: "unit"} if is_users else {})
    if gpu:
        given["translation_info"] = (
            f"#iree_codegen.translation_info<pipeline = {target.kernel_dialect.pipeline} "
            f"workgroup_size = {list(kernel.workgroup)}>"
        )
    listed = ", ".join(f"{name} = {value}" for name, value in given.items())
    function = f"({parameters}) attributes {{{listed}}} {{\n{_indented(printer.text, 6)}"
    count = _workgroup_count(kernel)
    digest = hashlib.sha256(f"{function}{count}".encode()).hexdigest()[:8]
    symbol = "_".join(filter(None, (_identifier(kernel.name), label, digest)))
    text = f"""\
stream.executable private @{symbol} {{
  stream.executable.export public @{symbol} workgroups{count}
  }}
  builtin.module {{
    func.func @{symbol}{function}
      return
    }}
  }}
}}"""
    return KernelExecutable(symbol, text, takes_start)


def _identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", name).lstrip("_0123456789") or "kernel"


def _indented(text: Text, spaces: int) -> str:
    return textwrap.indent("\n".join(text.lines()), " " * spaces)


def _size_parameters(kernel: KernelIr) -> list[str]:
    return [f"%size{n}: index" for n in range(len(kernel.sizes))]


def _workgroup_count(kernel: KernelIr) -> str:
    """Returns the region in which the host computes the grid."""
    printer = BodyPrinter(text := Text(1, is_gpu=False))
    launch = KernelBlock([], list(kernel.launch.ops), kernel.launch.yields)
    ir.without_dead_ops(launch, set())
    printer.ops(launch.ops)
    counts = ", ".join(text.scalar(x, "index").id for x in launch.yields)
    text.add(f"stream.return {counts} : index, index, index")
    sizes = ", ".join(_size_parameters(kernel))
    return f"({sizes}) -> (index, index, index) {{\n{_indented(text, 4)}"


def _declare_memory(
    kernel: KernelIr, printer: BodyPrinter, target: Target, takes_start: bool
) -> Iterator[str]:
    """Prints a memref for each buffer, and yields the function's parameters."""
    text, gpu, local_space = printer.text, target.gpu_limits, target.kernel_dialect.local_space

    def bound(name: str, element: str, length: Any) -> MemRef:
        layout = ", strided<[1], offset: ?>" * text.is_gpu
        type = f"memref<{length if isinstance(length, int) else '?'}x{element}{layout}>"
        sized = type if isinstance(length, int) else f"{type}{{{length.id}}}"
        start = "%start" if text.is_gpu else text.constant(0, "index").id
        binding = f"{name}_binding[{start}] : !stream.binding"
        text.add(f"{name} = stream.binding.subspan {binding} -> {sized}")
        return MemRef(name, type)

    def argument(buffer: KernelBuffer) -> str:
        length: Any = buffer.static_length
        if length is None:
            length = text.constant(1, "index")
            for size in buffer.shape:
                length = text.apply("arith.muli", length, text.scalar(size, "index"))
        name = text.new_id(_identifier(buffer.name))
        if words := Words.of(buffer, gpu) if gpu else None:
            length = (
                length // words.held
                if isinstance(length, int)
                else text.apply("arith.divui", length, text.constant(words.held, "index"))
            )
        memref = bound(name, words.type if words else STORED_AS[buffer.dtype], length)
        printer.memrefs[buffer] = memref._replace(words=words)
        return f"{name}_binding: !stream.binding"

    def scratch(name: str, element: str, length: int, is_shared: bool, is_zeroed: bool) -> MemRef:
        space = "#gpu.address_space<workgroup>" if is_shared else local_space
        memref = MemRef(
            text.new_id(_identifier(name)), f"memref<{length}x{element}{space and ', '}{space}>"
        )
        allocation = "alloc()" if is_shared else "alloca()" + " alignment = 64" * (not text.is_gpu)
        text.add(f"{memref.id} = memref.{allocation} : {memref.type}")
        if is_zeroed:
            zero, end, one = (text.constant(n, "index").id for n in (0, length, 1))
            text.add(f"scf.for %element = {zero} to {end} step {one} {{")
            number = text.constant(0, element).id
            text.add(f"  memref.store {number}, {memref.id}[%element] : {memref.type}")
            text.add("}")
        return memref

    yield from map(argument, kernel.buffers_in("input"))
    yield from _size_parameters(kernel)
    yield from ["%start: index"] * takes_start
    yield from map(argument, kernel.buffers_in("result"))
    if printer.checks:
        text.location = f' loc("{STATUS_FILE}":0:0)'
        printer.status = bound("%status", "i32", STATUS_WORDS * len(printer.checks))
        text.location = ""
        yield "%status_binding: !stream.binding"
        if any(op.name == "while" for op in kernel.body.walk()):
            printer.failed = scratch("failed", "i32", 1, is_shared=False, is_zeroed=True)
    for buffer in kernel.buffers_in("shared", "local"):
        is_shared = text.is_gpu and buffer.space == "shared"
        # LLVM may drop a bounds check on an index that was read from uninitialized memory.
        is_zeroed = kernel.is_checked and not text.is_gpu
        element, length = STORED_AS[buffer.dtype], buffer.static_length or 0
        printer.memrefs[buffer] = scratch(buffer.name, element, length, is_shared, is_zeroed)


def _require_runnable(kernel: KernelIr, target: Target) -> None:
    gpu, first = target.gpu_limits, [kernel.frame]
    if not target.has_kernels:
        reason = f"{target.name} cannot run kernels in Python. Choose the cpu or a GPU"
        raise refusal(kernel.name, reason, first)
    if kernel.workgroup != (1, 1, 1) and (barrier := threads.divergent_barrier(kernel)):
        reason = (
            "this barrier is under a branch or a loop that depends on the thread, so some threads "
            "may never reach it. Move it to where every thread of the workgroup passes"
        )
        raise refusal(kernel.name, reason, barrier.stack)
    for op in kernel.body.walk():
        buffer = op.attributes.get("buffer")
        dtypes: set[Any] = {
            op.attributes.get("dtype"),
            buffer and buffer.dtype,
            *(x.dtype for x in op.results),
        }
        for dtype in dtypes - target.dtypes - {None, ir.BOOL}:
            raise refusal(kernel.name, f"{target.name} has no {dtype_label(dtype)} here", op.stack)
    if gpu and (
        math.prod(kernel.workgroup) > gpu.max_threads
        or any(n > most for n, most in zip(kernel.workgroup, gpu.max_workgroup_sizes, strict=True))
    ):
        reason = (
            f"its workgroup is {kernel.workgroup}, and {target.name} allows {gpu.max_threads} "
            f"threads here, and {gpu.max_workgroup_sizes} along the axes. Use a smaller workgroup"
        )
        raise refusal(kernel.name, reason, first)


def _require_memory(kernel: KernelIr, target: Target) -> None:
    gpu, first = target.gpu_limits, [kernel.frame]
    limits: list[tuple[tuple[str, ...], int]] = [(("shared", "local"), _STACK_BYTES)]
    if gpu:
        limits = [(("shared",), gpu.max_shared_bytes), (("local",), _STACK_BYTES)]
    for spaces, most in limits:
        used = sum((x.static_length or 0) * x.dtype.itemsize for x in kernel.buffers_in(*spaces))
        if used > most:
            reason = (
                f"a workgroup needs {used:,} bytes of {' and '.join(spaces)} memory, and "
                f"{target.name} has {most:,} here. Use smaller arrays or fewer threads"
            )
            raise refusal(kernel.name, reason, first)
