"""`explorer.explore`: works out what it was given, and makes the widget for it."""

from __future__ import annotations

import os
from typing import Any

import torch

import explorer.lazy
from explorer.api.backends import LoweredModule
from explorer.api.computation import Computation
from explorer.api.mlir_program import MlirProgram
from explorer.api.playground import open_mlir
from explorer.api.program import Program
from explorer.api.stage import Stage
from explorer.errors import ExplorerError
from explorer.widgets import subjects
from explorer.widgets.calls import Call
from explorer.widgets.other_subjects import Lowered, Mlir, OneStage
from explorer.widgets.widget import Explorer


def explore(subject: Any, /, *args: Any, **kwargs: Any) -> Explorer:
    """Shows a model, traced on these inputs, with its graph, IR, kernels and results linked.

    In place of a model it takes a computation, a program, a stage, MLIR as text or as a file, or
    `explorer.lazy` itself, to follow the steps of a loop as they run.
    """
    call = Call(args, kwargs)
    given = call if args or kwargs else None
    if subject is explorer.lazy:
        return Explorer._following_the_lazy_device()
    text = subject if isinstance(subject, str) else ""
    if isinstance(subject, str | os.PathLike):
        subject = open_mlir(subject)
    if isinstance(subject, LoweredModule):
        return Explorer(Lowered(subject))
    if isinstance(subject, Computation):
        return Explorer(subjects.Traced(subject, given))
    if isinstance(subject, Program):
        traced = subjects.Traced(subject._computation, given)
        traced.add_program(subject)
        return Explorer(traced)
    if isinstance(subject, MlirProgram):
        widget = explore(subject._stage, *args)
        widget.device, widget.optimize = subject.device.name, subject._optimize
        return widget
    if isinstance(subject, Stage) and subject.name == "mlir":
        return Explorer(Mlir(subject, given, text), panes=("edit", "graph"))
    if isinstance(subject, Stage):
        return Explorer(OneStage(subject, given))
    if callable(subject):
        return Explorer(subjects.Model(subject, call))
    hint = " Write explore(model, x), not explore(model(x))." if torch.is_tensor(subject) else ""
    if subject is None:
        hint = " get_latest_computation() is None until a step has run."
    raise ExplorerError(
        "explore() takes a model with its inputs, a computation, a program, MLIR or "
        f"explorer.lazy, and was given a {type(subject).__name__}.{hint}"
    )
