"""The functions of `explorer.lazy`."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from explorer import forks
from explorer.api.computation import Computation
from explorer.api.recorded import require_name
from explorer.errors import ExplorerError
from explorer.lazy.executor import Executor
from explorer.lazy.recorder import DeviceRecorder
from explorer.lazy.registration import Registration
from explorer.runtime.devices import Device, open_device
from explorer.steps.log import History
from explorer.steps.planning import StepOptions
from explorer.steps.reporting import Metrics, report

_MODES = ("graph", "op-by-op")

# One recorder serves the whole process, so tensors outlive `shutdown` and a change of device.
_recorder = DeviceRecorder()
_registration: Registration | None = None
_settings: Any = None
_lock = forks.released_in_child(threading.Lock())


def initialize(
    device: str | Device | None = None,
    *,
    mode: str = "graph",
    optimize: bool = True,
    strict: bool = False,
    kernels: Mapping[Any, Any] | None = None,
    disable: str | Sequence[str] = (),
    passes: Any = (),
    schedule: Any = None,
    flags: Sequence[str] = (),
) -> None:
    """Makes `"lazy"` a device that runs on `device`. Calling it again alike changes nothing.

    With `mode="op-by-op"`, each op runs at once. The other options are those of `compile`.
    """
    global _registration, _settings
    if mode not in _MODES:
        raise ExplorerError(f"mode= is one of {', '.join(map(repr, _MODES))}, not {mode!r}.")
    with _lock:
        keeps_device = device is None and _registration is not None
        opened = _recorder.executor.device if keeps_device else open_device(device)
        options = StepOptions.checked(
            opened.target, optimize=optimize, strict=strict, kernels=kernels, disable=disable,
            passes=passes, schedule=schedule, flags=flags,
        )  # fmt: skip
        settings = (opened, mode, options)
        is_bare_repeat = keeps_device and (mode, options) == ("graph", StepOptions())
        if _registration is None:
            _registration = Registration(_recorder)
            _recorder.reset()
        elif is_bare_repeat or settings == _settings:
            return _registration.verify()
        _settings = settings
        _recorder.configure(Executor(opened, options, _recorder.metrics), mode == "op-by-op")
    report(f"lazy backend initialized on {opened.name} ({opened.description})")


def shutdown() -> None:
    """Undoes all that `initialize` did to PyTorch. Existing lazy tensors can still be read."""
    global _registration
    with _lock:
        if _registration is not None:
            _registration.undo()
            _registration = _recorder.latest = None
            report("lazy backend shut down")


def mark_step() -> None:
    """Computes every lazy tensor that is still pending, as one graph."""
    _recorder.step()


def forget_graphs() -> None:
    _recorder.forget_graphs()


def get_latest_computation() -> Computation | None:
    """Returns the graph that ran last, for a step or for a read, or None before the first."""
    return step.computation if (step := _recorder.latest) else None


def set_parameter_name(tensor: torch.Tensor, name: str) -> bool:
    """Names device data in every later graph. False if the tensor is a pending value instead."""
    if not _recorder.owns(tensor):
        what = f"a tensor on {tensor.device}" if torch.is_tensor(tensor) else type(tensor).__name__
        raise ExplorerError(
            f"set_parameter_name needs a lazy tensor, and was given {what}. "
            'Move it with .to("lazy").'
        )
    require_name(name)
    return _recorder.set_name(tensor, name)


def metrics() -> Metrics:
    """Returns a copy of the counts since `initialize`."""
    return _recorder.metrics.copy()


def history() -> History:
    """Returns the last 200 executions, with the line that cut each graph and why it was new."""
    return _recorder.log.history()
