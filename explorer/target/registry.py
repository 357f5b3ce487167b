"""The targets that can be named. None of them needs its hardware or a driver."""

import importlib

from explorer.errors import DeviceError
from explorer.graph.names import did_you_mean
from explorer.target.model import Target

# Each of these defines a TARGET, or a list of TARGETS.
MODULES = [
    "explorer.target.cpu",
    "explorer.target.vulkan",
    "explorer.target.vmvx",
    "explorer.target.mlir_jit",
    "explorer.target.processors",
    "explorer.target.vendor_gpus",
]


def targets() -> list[Target]:
    """Returns all targets that a computation can be lowered for, with `name` and `description`."""
    modules = map(importlib.import_module, MODULES)
    return [x for module in modules for x in getattr(module, "TARGETS", None) or [module.TARGET]]


def named(name: object) -> Target | None:
    """Returns the target with this name or alias, ignoring case, or None."""
    plain = str(name).strip().lower().replace("_", "-").replace(" ", "-")
    return next((x for x in targets() if plain in (x.name, *x.aliases)), None)


def find_target(wanted: str | Target) -> Target:
    if target := wanted if isinstance(wanted, Target) else named(wanted):
        return target
    names = [target.name for target in targets()]
    guess = did_you_mean(str(wanted).lower(), names)
    raise DeviceError(f"There is no target {wanted!r}. Choose from {', '.join(names)}.{guess}")
