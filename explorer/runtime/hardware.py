"""Tells from a binary's own note of its target whether a device here can run it.

IREE checks the kind of device, but not the processor's features: it would run an instruction
that the processor lacks, and that ends the process.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

import torch

from explorer.runtime.devices import Device
from explorer.runtime.vulkan import fit

_TARGET = re.compile(rb'#hal\.executable\.target<"([\w-]+)", "([\w-]+)"(?:, \{([^<]*))?')
_FEATURES = re.compile(rb'cpu_features = "([^"]*)"')
_SEARCHED_BYTES = 2**25  # the note comes before a module's weights, which need not be read

# For each of IREE's target backends: our name for its device, and all the devices that run it.
_DEVICES = {"llvm-cpu": ("cpu", "vmvx"), "vmvx": ("vmvx", "cpu"), "vulkan-spirv": ("vulkan",)}
_DEVICES |= {"metal-spirv": ("metal",), "rocm": ("hip",)}
_ARCHITECTURES = {"x86_64": "x86_64", "arm64": "arm_64", "aarch64": "arm_64"}
_LLVM_NAMES = {"fma3": "fma", "dot": "dotprod", "fp16arith": "fullfp16"}


def incompatibility(vmfb: Any, device: Device) -> str | None:
    """Returns why the device cannot run the binary, as words to follow "it", or None."""
    reasons = [
        _target_mismatch(backend.decode(), format.decode(), settings, device)
        for backend, format, settings in _TARGET.findall(vmfb, 0, _SEARCHED_BYTES)
    ]
    # Of several variants for the processor, IREE may take one that it cannot run.
    fatal = next((reason for reason in reasons if reason and _LACKS in reason), None)
    if fatal or (reasons and all(reasons)):
        return fatal or reasons[0]
    return fit.incompatibility(vmfb, _SEARCHED_BYTES, gpu) if (gpu := device.target.gpu) else None


_LACKS = "which this one lacks"


def _target_mismatch(backend: str, format: str, settings: bytes, device: Device) -> str | None:
    suited = _DEVICES.get(backend, (backend,))
    if device.target.name not in suited:
        return f"was compiled for the {suited[0]} device, not for {device.name}"
    if backend != "llvm-cpu":
        return None
    processor = _processor()
    here = _ARCHITECTURES.get(processor["architecture"], "")
    if not format.endswith(here):
        return f"was compiled for another kind of processor ({format}), and this one is {here}"
    used = _features_in_use(settings)
    if lacking := sorted(name for name in used if processor.get(_plain(name)) is False):
        return f"was compiled for a processor with {', '.join(lacking)}, {_LACKS}"
    return None


def _features_in_use(settings: bytes) -> set[str]:
    """Returns the enabled CPU features. A feature's last mention decides, as in LLVM.

    "host" lists all that the processor's model has, then turns off what a virtual machine hides.
    """
    listed = b",".join(_FEATURES.findall(settings)).decode().split(",")
    is_on = {feature[1:]: feature.startswith("+") for feature in listed}
    return {name for name in is_on if is_on[name]}


@functools.cache
def _processor() -> Mapping[str, Any]:
    found = {_plain(name): value for name, value in torch.cpu.get_capabilities().items()}
    return {_LLVM_NAMES.get(name, name): value for name, value in found.items()}


def _plain(feature: str) -> str:
    return re.sub(r"[-_.]", "", feature)
