"""What we know of each processor's assembly: its registers, and its arithmetic on floats."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from explorer.target import Target, cpu
from explorer.target.processors import CPU, TRIPLE

REGISTER = re.compile(
    r"%(?:[xyz]mm|[a-z]+\b|[a-z]+(?=\d))\w*"  # x86's, and PTX's
    r"|(?<![\w.])(?:[xwvqdshbz]|f?[tsa])(?:\d+\b|\[\d+:\d+\])"  # Arm's, RISC-V's and AMD's
)
_X86_FLOAT = re.compile(r"v?(?:(fn?m(?:add|sub)\w*\d)|add|sub|mul|div|max|min|sqrt)([ps])([sdh])\b")
_FLOAT = re.compile(r"(v?)f(?:(n?m(?:la|ls|add|sub|acc|sac))|add|r?sub|mul|r?div|max|min|sqrt)")


class InstructionSet(NamedTuple):
    options: tuple[str, ...]  # that choose llvm-mca's model
    processor: str
    flops: Callable[[str, str], int]  # of an instruction, after one that set the vector's length
    multiply_add: str  # the widest, into register {}


def _x86_flops(line: str, setting: str) -> int:
    bits = 512 if "zmm" in line else 256 if "ymm" in line else 128
    if not (found := _X86_FLOAT.match(line)):
        return 2 * bits // 16 if "vdpbf16ps" in line else 0
    lanes = 1 if found[2] == "s" else bits // {"h": 16, "s": 32, "d": 64}[found[3]]
    return lanes * (2 if found[1] else 1)


def _arm_flops(line: str, setting: str) -> int:
    found, lanes = _FLOAT.match(line), re.search(r"\.(\d+)[hsd]\b", line)
    return (int(lanes[1]) if lanes else 1) * (2 if found[2] else 1) if found else 0


def _riscv_flops(line: str, setting: str) -> int:
    """Returns an instruction's FLOPs, for the target's 256-bit vector registers."""
    found, lanes = _FLOAT.match(line), 1
    if found and found[1] and (form := re.search(r"(\w+), e(\d+), m(f?)(\d)", setting)):
        bits = 256 // int(form[4]) if form[3] else 256 * int(form[4])
        lanes = int(form[1]) if form[1].isdigit() else bits // int(form[2])
    return lanes * (2 if found[2] else 1) if found else 0


def of(target: Target) -> InstructionSet | None:
    """Returns a target's instruction set, or None if its code is compiled again to run."""
    triple, name = target.setting(TRIPLE), target.setting(CPU) or "host"
    architecture = triple.partition("-")[0] or torch.cpu.get_capabilities()["architecture"]
    if architecture == "riscv64":
        name = "sifive-x280" if name.startswith("generic") else name  # which has no model
    options = (*[f"-mtriple={triple}"] * bool(triple), f"-mcpu={name.replace('host', 'native')}")
    name = cpu.PROCESSOR if name == "host" else name
    if architecture == "x86_64":
        registers = target.registers or cpu.TARGET.registers
        kind = "zmm" if registers and registers.lanes == 16 else "ymm"
        return InstructionSet(
            options, name, _x86_flops, f"vfmadd231ps %{kind}15, %{kind}15, %{kind}{{}}"
        )
    if architecture in ("aarch64", "arm64"):
        return InstructionSet(options, name, _arm_flops, "fmla v{}.4s, v31.4s, v31.4s")
    if architecture == "riscv64":
        return InstructionSet(options, name, _riscv_flops, "vfmacc.vv v{}, v31, v31")
    return None
