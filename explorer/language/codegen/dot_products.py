"""Prints the `dot` op as one of AVX-512's dot-product instructions, for which MLIR has no op that
IREE lowers. LLVM cancels the narrowing here against the widening of the loads."""

from __future__ import annotations

import torch

from explorer.language.codegen.text import Register, Text, type_of
from explorer.language.ir import KernelOp

_INSTRUCTIONS = {torch.bfloat16: "vdpbf16ps", torch.int8: "vpdpbusd"}


def dot_dtypes_in(mlir: str) -> set[torch.dtype]:
    return {dtype for dtype, name in _INSTRUCTIONS.items() if f'llvm.inline_asm "{name} ' in mlir}


def print_dot(text: Text, op: KernelOp) -> list[Register]:
    (sums, factors, matrix), dtype = op.operands, op.attributes["dtype"]
    element, count = "f32" if dtype.is_floating_point else "i32", factors.size
    word = _as_words(text, [text.gather([factors], range(count), element)], dtype)
    columns, results = text.all_of(matrix, element), []
    for n, total in enumerate(text.all_of(sums, element)):
        words = _as_words(text, columns[n * count : (n + 1) * count], dtype)
        operands = total, text.broadcast(word, total.lanes), words
        ids, types = (", ".join(getattr(x, part) for x in operands) for part in ("id", "type"))
        assembly = f'"{_INSTRUCTIONS[dtype]} $3, $2, $0", "=v,0,v,v" {ids}'
        found = text.define(f"llvm.inline_asm {assembly} : ({types}) -> {total.type}", *total[1:])
        results.append(text.resized(found, text.element_of(op.results[0])))
    return results


def _as_words(text: Text, registers: list[Register], dtype: torch.dtype) -> Register:
    """Narrows the elements, and joins them into one register of 32-bit words."""
    if dtype == torch.bfloat16:
        bits = (text.convert("bitcast", x, "i32") for x in registers)
        registers = [text.apply("arith.shrui", x, text.constant(16, *x[1:])) for x in bits]
    parts = [text.convert("trunci", x, f"i{8 * dtype.itemsize}") for x in registers]
    while len(parts) > 1:
        a, b, *parts = parts
        shuffle = f"vector.shuffle {a.id}, {b.id} {[*range(2 * a.lanes)]} : {a.type}, {b.type}"
        parts.append(text.define(shuffle, a.element, 2 * a.lanes))
    (joined,), lanes = parts, parts[0].lanes * dtype.itemsize // 4
    cast = f"llvm.bitcast {joined.id} : {joined.type} to {type_of('i32', lanes)}"
    return text.define(cast, "i32", lanes)
