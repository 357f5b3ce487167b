"""Processors other than this one, through IREE's LLVM backend."""

from __future__ import annotations

from dataclasses import replace

from explorer.target import cpu
from explorer.target.faults import Culprit
from explorer.target.model import Registers, Target, flag_name

CPU, FEATURES = "iree-llvmcpu-target-cpu", "iree-llvmcpu-target-cpu-features"
TRIPLE = "iree-llvmcpu-target-triple"
_AVX2, _AVX512, _NEON = Registers(16, 8), Registers(32, 16), Registers(32, 4)
_REGISTERS = {
    **dict.fromkeys(("x86-64-v3", "haswell", "broadwell", "skylake", "alderlake"), _AVX2),
    **dict.fromkeys(("znver1", "znver2", "znver3"), _AVX2),
    **dict.fromkeys(("x86-64-v4", "skylake-avx512", "cascadelake", "icelake-server"), _AVX512),
    **dict.fromkeys(("sapphirerapids", "emeraldrapids", "znver4", "znver5"), _AVX512),
}


def _processor(
    name: str, description: str, registers: Registers, *aliases: str, **settings: str
) -> Target:
    own = (f"--iree-llvmcpu-target-{x.replace('_', '-')}={y}" for x, y in settings.items())
    flags = (*(x for x in cpu.TARGET.flags if flag_name(x) != CPU), *own)
    return replace(
        cpu.TARGET,
        name=name,
        description=description,
        flags=flags,
        aliases=aliases,
        registers=registers,
        cache_bytes=2**20 if registers.number > 16 else Target.cache_bytes,
        host="",
        faults=cpu.TARGET.faults | (Culprit.WASM.faults if "wasm" in settings["triple"] else set()),
    )


def as_flagged(target: Target) -> Target:
    """Returns the target with the registers of the processor that the user's flags select. If that
    processor is unknown, `registers` is None, which turns our own kernels off."""
    if {CPU, FEATURES}.isdisjoint(map(flag_name, target.user_flags)):
        return target
    if target.registers not in (_AVX2, _AVX512):
        return target
    name, features = target.setting(CPU), target.setting(FEATURES).split(",")
    registers = target.registers if name == "host" else _REGISTERS.get(name)
    if "+avx512f" in features or {"+avx2", "+fma"} <= set(features):
        registers = _AVX512 if "+avx512f" in features else registers or _AVX2
    if not {"-avx512f", "-avx2", "-fma"}.isdisjoint(features):
        registers = _AVX2 if {"-avx2", "-fma"}.isdisjoint(features) and registers else None
    return replace(target, registers=registers, dot_dtypes=frozenset())


_X86 = "x86_64-none-elf"
TARGETS = [
    _processor(
        "x86-64-avx2", "x86-64 with AVX2: 16 registers of 8 floats", _AVX2,
        "avx2", "x86-64", "x86", "x86-64-v3", triple=_X86, cpu="x86-64-v3",
    ),
    _processor(
        "x86-64-avx512", "x86-64 with AVX-512: 32 registers of 16 floats", _AVX512,
        "avx512", "avx-512", "x86-64-v4", triple=_X86, cpu="x86-64-v4",
    ),
    _processor(
        "aarch64", "64-bit Arm with Neon: 32 registers of 4 floats", _NEON,
        "arm64", "arm", "neon", triple="aarch64-none-elf", cpu="neoverse-n1",
    ),
    _processor(
        "riscv64", "64-bit RISC-V with vectors: 32 registers of 8 floats", Registers(30, 8),
        "riscv", "risc-v", "rvv", triple="riscv64-none-elf", abi="lp64d", cpu="generic-rv64",
        cpu_features="+m,+a,+f,+d,+c,+v,+zvl256b",
    ),
    _processor(
        "wasm32", "WebAssembly with SIMD: vectors of 4 floats", Registers(16, 4),
        "wasm", "webassembly", triple="wasm32-unknown-unknown", cpu="generic",
        cpu_features="+simd128",
    ),
]  # fmt: skip
