"""See what the compiler did with each line of a PyTorch model."""

import importlib
from typing import Any

from explorer.versions import warn_if_unsupported as _warn_if_unsupported

_warn_if_unsupported()

# Each name is imported when first used, so `import explorer` is quick and changes nothing in torch.
_NAMES = {
    "analysis.ir.stage_passes": "Passes",
    "analysis.kernels.dispatches": "Dispatch Dispatches",
    "analysis.numerics.verify": "Verification",
    "analysis.performance.profile": "Profile roofline",
    "analysis.performance.program_cost": "Cost",
    "api.backends": "BackendError LoweredModule register_backend to_backend",
    "api.computation": "Computation open_onnx trace",
    "api.diff": "Difference diff",
    "api.lowered": "Lowered",
    "api.opened.mlir": "open_mlir",
    "api.program": "Program",
    "api.saved.reading": "load",
    "api.simulation": "Simulation",
    "api.stage": "Stage",
    "api.stages": "Stages",
    "api.sweeps": "Sweep",
    "compiler.passes": "Pass",
    "drawing": "Figure FitWarning Overlay",
    "drawing.side_by_side": "side_by_side",
    "errors": "Cancelled CompileError DeviceError ExplorerError FallbackWarning GuardError "
    "InvalidValueError KernelError Mismatch MlirError OutOfMemoryError OutOfRangeError "
    "PassError ScheduleError SimulationError",
    "graph": "Op Source",
    "language.kernel": "Kernel kernel",
    "lowering.schedules.schedule": "Schedule",
    "lowering.user_passes.editor": "GraphEditor",
    "lowering.user_passes.rewrite": "Rewrite",
    "recording.tracing.arguments": "dynamic",
    "recording.tracing.python_op": "python_op",
    "runtime.call_log": "record_calls",
    "runtime.devices": "Device devices",
    "runtime.vmfb": "load_vmfb",
    "target": "Target targets",
    "widgets.explore": "explore",
    "widgets.selection": "Selection",
    "widgets.sweep": "sweep",
    "widgets.widget": "Explorer",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

__all__ = ["dynamo", "language", "lazy"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name in ("dynamo", "language", "lazy"):
        return importlib.import_module(f"explorer.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'explorer' has no attribute {name!r}")
    return getattr(importlib.import_module(f"explorer.{_HOMES[name]}"), name)


def load_ipython_extension(shell: Any) -> None:
    """Adds the cell magics `%%explore` and `%%mlir`."""
    importlib.import_module("explorer.widgets.magics").register(shell)


def __dir__() -> list[str]:
    return sorted(__all__)
