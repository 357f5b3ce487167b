"""See what the compiler did with each line of a PyTorch model."""

import importlib
from typing import Any

from explorer.errors import ExplorerError, GuardError
from explorer.versions import warn_if_unsupported as _warn_if_unsupported

_warn_if_unsupported()

# Each name is imported when first used, so `import explorer` is quick and changes nothing in torch.
_HOMES = {
    "Computation": "api.computation",
    "Program": "api.program",
    "devices": "runtime.devices",
    "diff": "api.diff",
    "dynamic": "recording.tracing.arguments",
    "explore": "widgets.explore",
    "load": "api.saved",
    "load_vmfb": "runtime.vmfb",
    "open_mlir": "api.playground",
    "python_op": "recording.tracing.python_op",
    "record_calls": "runtime.call_log",
    "register_backend": "api.backends",
    "to_backend": "api.backends",
    "trace": "api.computation",
}

__all__ = ["ExplorerError", "GuardError", "lazy"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name == "lazy":
        return importlib.import_module("explorer.lazy")
    if name not in _HOMES:
        raise AttributeError(f"module 'explorer' has no attribute {name!r}")
    return getattr(importlib.import_module(f"explorer.{_HOMES[name]}"), name)


def load_ipython_extension(shell: Any) -> None:
    """Adds the cell magics `%%explore` and `%%mlir`."""
    importlib.import_module("explorer.widgets.magics").register(shell)


def __dir__() -> list[str]:
    return sorted(__all__)
