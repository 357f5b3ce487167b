"""A Vulkan device's capabilities, and their translation to IREE's target attribute."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import torch

# Our own entries in the target attribute.
LOOP_LIMIT = "explorer.max_loop_turns"
HIDDEN_SIGN_EXTENSIONS = "explorer.hide_sign_extensions"

BYTES = frozenset({"shaderInt8", "storageBuffer8BitAccess"})
SHORTS = frozenset({"shaderInt16", "storageBuffer16BitAccess"})
HALVES = frozenset({"shaderFloat16", "storageBuffer16BitAccess"})
LONGS, DOUBLES = frozenset({"shaderInt64"}), frozenset({"shaderFloat64"})

_NEEDS: dict[torch.dtype, frozenset[str]] = {
    # With no i64 arithmetic, IREE computes in pairs of i32.
    **dict.fromkeys((torch.float32, torch.int32, torch.int64), frozenset()),
    # Without 8-bit storage, IREE packs bools in words and loses those in a last, partial word.
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8), BYTES),
    **dict.fromkeys((torch.int16, torch.bfloat16), SHORTS),
    torch.float16: HALVES,
    torch.float64: DOUBLES | LONGS,
}
_COMPUTE = {
    **{"fp64": "shaderFloat64", "fp16": "shaderFloat16"},
    **{"int64": "shaderInt64", "int16": "shaderInt16", "int8": "shaderInt8"},
}
_STORAGE = {
    "b64": "shaderInt64",
    "b16": "storageBuffer16BitAccess",
    "b8": "storageBuffer8BitAccess",
}
_MIN_THREADS = 64  # in a workgroup; subgroups of every size up to this fill it


@dataclass(frozen=True)
class Gpu:
    """A device's reported capabilities, minus those that its driver is known to get wrong.

    The defaults are only 8-bit and 32-bit types, and the minimum limits that Vulkan allows.
    """

    name: str
    path: str = ""
    kind: str = "other"  # or discrete, integrated, virtual or cpu
    driver: str = ""
    driver_version: int = 0
    api: tuple[int, int] = (1, 3)
    subgroup_size: int = 1
    features: frozenset[str] = BYTES  # by Vulkan's names
    max_workgroup_counts: tuple[int, ...] = (65535, 65535, 65535)
    max_workgroup_sizes: tuple[int, ...] = (128, 128, 64)
    max_threads: int = 128
    max_shared_bytes: int = 16384
    max_loop_turns: int | None = None  # iterations of all the loops of one thread together
    miscompares_sign_extensions: bool = False

    @property
    def dtypes(self) -> frozenset[torch.dtype]:
        return frozenset(dtype for dtype, needs in _NEEDS.items() if needs <= self.features)

    @property
    def is_software(self) -> bool:
        """Whether the driver runs each subgroup in the vector lanes of a CPU."""
        return self.kind == "cpu"

    @property
    def float_controls(self) -> list[tuple[str, int]]:
        """The supported SPIR-V execution modes that keep IEEE special values, with bit widths."""
        modes = itertools.product(("SignedZeroInfNanPreserve", "DenormPreserve"), (16, 32, 64))
        return [(mode, bits) for mode, bits in modes if f"shader{mode}Float{bits}" in self.features]

    @property
    def launch_limits(self) -> tuple[int, ...]:
        """The workgroup counts past which IREE makes a kernel loop. That would use up a driver's
        iteration limit, so such a driver gets none, and the self-test checks that it needs none."""
        return (2**31 - 1,) * 3 if self.max_loop_turns else self.max_workgroup_counts

    def portable(self) -> Gpu:
        """Returns the same device, restricted to the default types and limits."""
        identity = self.name, self.path, self.kind, self.driver, self.driver_version, self.api
        return Gpu(*identity, self.subgroup_size, self.features & BYTES)

    def attribute(self) -> str:
        """Returns IREE's target attribute. It enables no subgroup ops: IREE never tells the driver
        which subgroup size its code assumes, and a driver may choose one for each kernel."""

        def having(table: dict[str, str], *always: str) -> str:
            return "|".join([*always, *(x for x in table if table[x] in self.features)])

        threads = min(max(self.subgroup_size, _MIN_THREADS), self.max_threads)
        processor = (
            f"compute = {having(_COMPUTE, 'fp32', 'int32')}, storage = {having(_STORAGE, 'b32')}, "
            f"subgroup = none, subgroup_size_choices = [{threads}], "
            f"max_workgroup_sizes = {_as_i32(self.max_workgroup_sizes)}, "
            f"max_thread_count_per_workgroup = {self.max_threads}, "
            f"max_workgroup_memory_bytes = {self.max_shared_bytes}, "
            f"max_workgroup_counts = {_as_i32(self.launch_limits)}"
        )
        ours = f"{LOOP_LIMIT} = {self.max_loop_turns}, " if self.max_loop_turns else ""
        ours += f"{HIDDEN_SIGN_EXTENSIONS}, " if self.miscompares_sign_extensions else ""
        return (
            '#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", '
            f'"vulkan-spirv-fb", {{{ours}iree_codegen.target_info = #iree_gpu.target<'
            f'arch = "generic", features = "spirv:v1.6,cap:Shader", wgp = <{processor}>>}}>]>'
        )


def _as_i32(limits: tuple[int, ...]) -> list[int]:
    return [min(limit, 2**31 - 1) for limit in limits]
