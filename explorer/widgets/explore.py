"""`explorer.explore`: works out what it was given, and makes the widget for it."""

from __future__ import annotations

import os
from typing import Any, cast

import torch

import explorer.lazy
from explorer.api.backends import LoweredModule
from explorer.api.computation import Computation
from explorer.api.lowered import Lowered
from explorer.api.mlir_program import MlirProgram, default_device
from explorer.api.opening import open_mlir
from explorer.api.program import Program
from explorer.api.stage import Stage
from explorer.compiler.toolchain import OPENED
from explorer.errors import ExplorerError
from explorer.widgets import subjects
from explorer.widgets.inputs import Inputs
from explorer.widgets.traced_model import TracedModel
from explorer.widgets.widget import Explorer


def explore(subject: Any, /, *args: Any, **kwargs: Any) -> Explorer:
    """Shows a model, traced on these inputs, with its graph, IR, kernels and results linked.

    In place of a model it takes a computation, a program, a stage, MLIR as text or as a file, or
    `explorer.lazy` itself, to follow the steps of a loop as they run.
    """
    call = Inputs(args, kwargs)
    given = call if args or kwargs else None
    if subject is explorer.lazy:
        return Explorer.following_the_lazy_device()
    text = subject if isinstance(subject, str) else ""
    if isinstance(subject, str | os.PathLike):
        subject = open_mlir(subject)
    if isinstance(subject, LoweredModule):
        return Explorer(subjects.of_backend(subject))
    if isinstance(subject, Computation):
        return Explorer(subjects.of_computation(subject, given))
    if isinstance(subject, Lowered):
        subject = subject.load()
    if isinstance(subject, Program):
        traced = subjects.of_computation(cast(Computation, subject.computation), given)
        traced.add_program(subject)
        return Explorer(traced)
    if isinstance(subject, MlirProgram):
        widget = explore(subject.stage, *args)
        widget.device, widget.optimize = subject.device.name, subject.plan.options.optimize
        return widget
    if isinstance(subject, Stage) and subject.ir.spec is OPENED:
        device = default_device(*subject.ir.modules)
        return Explorer(subjects.of_mlir(subject, given, text), device, panes=("edit", "graph"))
    if isinstance(subject, Stage):
        return Explorer(subjects.of_stage(subject, given))
    if callable(subject):
        return Explorer(subjects.of_model(TracedModel(subject, call)))
    hint = " Write explore(model, x), not explore(model(x))." if torch.is_tensor(subject) else ""
    if subject is None:
        hint = " get_latest_computation() is None until a step has run."
    raise ExplorerError(
        "explore() takes a model with its inputs, a computation, a program, MLIR or "
        f"explorer.lazy, and was given a {type(subject).__name__}.{hint}"
    )
