"""Tells whether SPIR-V that was compiled elsewhere gives right results on a device.

A driver need not refuse code that asks too much of it, and cannot know what the code assumes.
"""

from __future__ import annotations

import re
import struct
from typing import Any

from explorer.target.gpus import HIDDEN_SIGN_EXTENSIONS, LOOP_LIMIT, Gpu

# SPIR-V's header, and the OpCapability instructions that follow it.
_CAPABILITIES = re.compile(rb"\x03\x02\x23\x07\0[\0-\x06]\x01\0.{12}((?:\x11\0\x02\0.{4})+)", re.S)
_LOOP = re.compile(rb"\xf6\0\x04\0")  # OpLoopMerge
_SIGN_EXTENSION = re.compile(rb"\x72\0\x04\0")  # OpSConvert
_SUBGROUP_OPS = range(61, 69)
_FEATURES = {
    9: "shaderFloat16",
    10: "shaderFloat64",
    11: "shaderInt64",
    22: "shaderInt16",
    39: "shaderInt8",
    4433: "storageBuffer16BitAccess",
    4448: "storageBuffer8BitAccess",
    4464: "shaderDenormPreserveFloat32",
    4466: "shaderSignedZeroInfNanPreserveFloat32",
}


def incompatibility(vmfb: Any, searched_bytes: int, gpu: Gpu) -> str | None:
    """Returns why the GPU cannot run the binary, as words to follow "it", or None."""

    def noted(pattern: str) -> str | None:
        found = re.compile(pattern.encode()).search(vmfb, 0, searched_bytes)
        return found[1].decode() if found else None

    listed = b"".join(_CAPABILITIES.findall(vmfb, 0, searched_bytes))
    used = {capability for _, capability in struct.iter_unpack("<II", listed)}
    if lacking := {_FEATURES[x] for x in used & _FEATURES.keys()} - gpu.features:
        return f"needs {', '.join(sorted(lacking))}, which this device lacks or gets wrong"
    sizes = noted(r"subgroup_size_choices = \[([\d, ]+)")
    if sizes and sizes != str(gpu.subgroup_size) and not used.isdisjoint(_SUBGROUP_OPS):
        return f"was compiled for subgroups of {sizes}, and this device's have {gpu.subgroup_size}"
    limit = noted(rf"{re.escape(LOOP_LIMIT)} = (\d+)")
    is_unchecked = gpu.max_loop_turns and limit != str(gpu.max_loop_turns)
    if is_unchecked and _LOOP.search(vmfb, 0, searched_bytes):
        return f"has loops that may exceed this driver's {gpu.max_loop_turns:,} iterations"
    is_bare = gpu.miscompares_sign_extensions and not noted(f"({HIDDEN_SIGN_EXTENSIONS})")
    if is_bare and _SIGN_EXTENSION.search(vmfb, 0, searched_bytes):
        return "widens integers, which this driver then compares wrongly"
    # Only our own target keeps to the number in it, or says anything by it.
    count = noted(r'arch = "generic"[^>]*max_workgroup_counts = \[(\d+)')
    if count and int(count) > gpu.launch_limits[0]:
        return f"may launch more than the {gpu.launch_limits[0]:,} workgroups of this device"
    return None
