"""Hides sign extensions from a driver that gets them wrong.

Mesa 22.3 narrows the comparison of a sign-extended integer with a constant, and finds `0 >= 1`.
"""

from __future__ import annotations

import re

_CONVERSION = re.compile(
    r"^( *)(%\w+) = spirv\.SConvert (%\w+) : (\S*i(\d+)>?) to (\S*i(\d+)>?)", re.M
)


def hidden(mlir: str) -> str:
    return _CONVERSION.sub(_spelled_out, mlir)


def _spelled_out(found: re.Match[str]) -> str:
    indent, result, operand, narrow, bits, wide, wide_bits = found.groups()
    if int(wide_bits) < int(bits):
        return found[0]
    n, sign = f"%wide_{result[1:]}", 2 ** (int(bits) - 1)
    constant = f"dense<{sign}>" if wide.startswith("vector") else sign
    lines = (
        f"{n} = spirv.UConvert {operand} : {narrow} to {wide}",
        f"{n}_sign = spirv.Constant {constant} : {wide}",
        f"{n}_biased = spirv.BitwiseXor {n}, {n}_sign : {wide}",
        f"{result} = spirv.ISub {n}_biased, {n}_sign : {wide}",
    )
    return "\n".join(indent + line for line in lines)
