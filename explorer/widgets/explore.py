"""`explorer.explore`: works out what it was given, and makes the widget for it."""

from __future__ import annotations

import os
from types import ModuleType
from typing import Any

import torch

from explorer.api.backends import LoweredModule
from explorer.api.computation import Computation, open_onnx
from explorer.api.lowered import Lowered
from explorer.api.opened.mlir import contents_of
from explorer.api.opened.stage import OpenedStage
from explorer.api.opened.unit import MlirUnit
from explorer.api.program import Program
from explorer.api.simulation import Simulation
from explorer.api.stage import Stage
from explorer.errors import DeviceError, ExplorerError
from explorer.language.kernel import Kernel
from explorer.recording import exported
from explorer.recording.onnx import is_onnx
from explorer.runtime.devices import open_device
from explorer.widgets.state import workloads
from explorer.widgets.state.inputs import Inputs
from explorer.widgets.state.steering import Steering
from explorer.widgets.state.traced_model import TracedModel
from explorer.widgets.widget import Explorer


def explore(subject: Any, /, *args: Any, **kwargs: Any) -> Explorer:
    """Shows a model, traced on these inputs, with its graph, IR, kernels and results linked.

    In place of a model it takes a computation, a program, a stage, a simulation, MLIR, an exported
    program, a .pt2 or .onnx file, or `explorer.lazy` or `explorer.dynamo`, to follow their steps.
    """
    call = Inputs(args, kwargs)
    given = call if args or kwargs else None
    if isinstance(subject, ModuleType) and subject.__name__ == "explorer.lazy":
        return Explorer.following("the lazy device")
    if isinstance(subject, ModuleType) and subject.__name__ == "explorer.dynamo":
        return Explorer.following("torch.compile", subject.history())
    if isinstance(subject, Simulation):
        kernel = Kernel(subject.call.definition).with_parameters(**subject.call.parameters)
        traced = TracedModel(kernel, Inputs(subject.args))
        return Explorer(workloads.of_model(traced), panes="threads")
    if exported.is_exported(subject):
        subject, *inputs = exported.as_call(subject, args, kwargs)
        call = Inputs(*inputs)
    elif is_onnx(subject):
        subject = open_onnx(subject)
    elif isinstance(subject, str | bytes | os.PathLike):
        return Explorer(workloads.of_mlir(*contents_of(subject), given))
    if isinstance(subject, LoweredModule):
        return Explorer(workloads.of_backend(subject))
    if isinstance(subject, Computation):
        return Explorer(workloads.of_computation(subject, given))
    if isinstance(subject, Lowered | Program):
        return _of_compiled(subject, call)
    if isinstance(subject, OpenedStage):
        return Explorer(workloads.of_opened(subject, given))
    if isinstance(subject, Stage):
        return Explorer(workloads.of_stage(subject, given))
    if callable(subject):
        return Explorer(workloads.of_model(TracedModel(subject, call)))
    hint = " Write explore(model, x), not explore(model(x))." if torch.is_tensor(subject) else ""
    if subject is None:
        hint = " get_latest_computation() is None until a step has run."
    raise ExplorerError(
        "explore() takes a model with its inputs, a computation, a program, a file, MLIR or "
        f"explorer.lazy, and was given a {type(subject).__name__}.{hint}"
    )


def _of_compiled(compiled: Lowered | Program, call: Inputs) -> Explorer:
    unit, is_here = compiled.unit, isinstance(compiled, Program) or _has_device(compiled)
    if isinstance(unit, Computation):
        workload = workloads.of_computation(unit, call if call.args or call.kwargs else None)
        workload.add_program(
            compiled.load() if is_here and isinstance(compiled, Lowered) else compiled
        )
        return Explorer(workload)
    assert isinstance(unit, MlirUnit)
    widget = explore(unit.stage, *call.args, **call.kwargs)
    widget.optimize, widget.function = compiled.plan.options.optimize, unit.function or ""
    device = getattr(compiled, "device", compiled.target).name if is_here else widget.device
    widget.steer(device, Steering.of(compiled, is_absent=not is_here))
    return widget


def _has_device(lowered: Lowered) -> bool:
    try:
        return bool(open_device(lowered.target.name))
    except DeviceError:
        return False
