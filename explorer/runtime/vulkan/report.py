"""What each Vulkan device reports of itself. IREE tells only a part of it.

A `Worker` runs this file, since no driver is loaded in the user's process. The structures are those
of `vulkan_core.h`, with padding in place of the members that we do not read.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import Structure, byref, c_char, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any

_VERSION_1_3 = 1 << 22 | 3 << 12
_KINDS = ("other", "integrated", "discrete", "virtual", "cpu")
_FLOAT_CONTROLS = [
    f"shader{mode}PreserveFloat{bits}"
    for mode in ("SignedZeroInfNan", "Denorm")
    for bits in (16, 32, 64)
]


def _structure(code: int, next: Structure | None = None, **members: Any) -> Any:
    """Makes a Vulkan structure, padded with more room than any of those used here needs."""
    fields = [("type", c_uint32), ("next", c_void_p), *members.items(), ("rest", c_uint64 * 128)]
    made = type("Chained", (Structure,), {"_fields_": fields})
    return made(code, next and ctypes.addressof(next))


def _words(count: int) -> Any:
    return c_uint32 * count


def _features(vulkan: Any, device: c_void_p) -> list[str]:
    of_1_2 = _structure(
        51, _0=_words(2), storageBuffer8BitAccess=c_uint32, _1=_words(4),
        shaderFloat16=c_uint32, shaderInt8=c_uint32,
    )  # fmt: skip
    of_1_1 = _structure(49, of_1_2, storageBuffer16BitAccess=c_uint32)
    of_1_0 = _structure(
        1000059000, of_1_1, _0=_words(39),
        shaderFloat64=c_uint32, shaderInt64=c_uint32, shaderInt16=c_uint32,
    )  # fmt: skip
    vulkan.vkGetPhysicalDeviceFeatures2(device, byref(of_1_0))
    return [
        name
        for group in (of_1_0, of_1_1, of_1_2)
        for name, _ in group._fields_
        if name.startswith(("shader", "storage")) and getattr(group, name)
    ]


def _report(vulkan: Any, device: c_void_p) -> dict[str, Any]:
    driver = _structure(
        52, None, id=c_uint32, name=c_char * 256, info=c_char * 256, _0=_words(3),
        **dict.fromkeys(_FLOAT_CONTROLS, c_uint32),
    )  # fmt: skip
    of_1_1 = _structure(50, driver, uuid=c_uint8 * 16, _0=_words(8), subgroup_size=c_uint32)
    of_1_0 = _structure(
        1000059001, of_1_1, api=c_uint32, driver_version=c_uint32, _0=_words(2), kind=c_uint32,
        name=c_char * 256, _1=_words(5), _2=_words(54),
        shared_bytes=c_uint32, counts=_words(3), threads=c_uint32, sizes=_words(3),
    )  # fmt: skip
    vulkan.vkGetPhysicalDeviceProperties2(device, byref(of_1_0))
    return {
        "name": of_1_0.name.decode(errors="replace"),
        "path": f"GPU-{bytes(of_1_1.uuid).hex()}",
        "kind": _KINDS[of_1_0.kind],
        "driver": (driver.name + b" " + driver.info).decode(errors="replace").strip(),
        "driver_version": of_1_0.driver_version,
        "api": (of_1_0.api >> 22 & 127, of_1_0.api >> 12 & 1023),
        "features": frozenset(
            _features(vulkan, device) + [x for x in _FLOAT_CONTROLS if getattr(driver, x)]
        ),
        "subgroup_size": of_1_1.subgroup_size,
        "max_workgroup_counts": tuple(of_1_0.counts),
        "max_workgroup_sizes": tuple(of_1_0.sizes),
        "max_threads": of_1_0.threads,
        "max_shared_bytes": of_1_0.shared_bytes,
    }


def reports() -> list[dict[str, Any]]:
    vulkan = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    application = _structure(0, name=c_void_p, _0=c_uint32, _1=c_void_p, _2=c_uint32, api=c_uint32)
    application.api = _VERSION_1_3
    creation = _structure(1, flags=c_uint32, application=c_void_p)
    creation.application = ctypes.addressof(application)
    instance, count, devices = c_void_p(), c_uint32(64), (c_void_p * 64)()
    if status := vulkan.vkCreateInstance(byref(creation), None, byref(instance)):
        raise OSError(f"Vulkan finds no driver that works (VkResult {status})")
    if vulkan.vkEnumeratePhysicalDevices(instance, byref(count), devices) < 0:
        return []
    return [_report(vulkan, c_void_p(device)) for device in devices[: count.value]]
