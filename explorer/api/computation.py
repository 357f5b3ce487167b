"""A recorded graph, before any target is chosen."""

from __future__ import annotations

import itertools
import sys
import traceback
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from explorer.analysis.ir import picks
from explorer.api.lowered import Lowered
from explorer.api.program import Program
from explorer.api.recorded import Recorded
from explorer.compiler.flags import with_flags
from explorer.errors import CompileError
from explorer.execution.plan import Options
from explorer.execution.plan_cache import plan_for
from explorer.execution.planner import warn_of_fallbacks
from explorer.recording import exported, onnx
from explorer.recording.tracing.trace import record
from explorer.runtime.devices import Device, open_device
from explorer.target import Target, find_target


def trace(model: Any, /, *args: Any, **kwargs: Any) -> Computation:
    """Records `model(*args, **kwargs)`, leaving it, the inputs and the random state as they are.

    It also takes an `ExportedProgram` or a .pt2 file, whose own examples are the default inputs.
    """
    if onnx.is_onnx(model):
        return open_onnx(model, *args, **kwargs)
    if exported.is_exported(model):
        model, args, kwargs = exported.as_call(model, args, kwargs)
    return Computation(record(model, args, kwargs))


def _warn_or_raise(messages: Iterable[str], strict: bool) -> None:
    for message in messages:
        if strict:
            raise CompileError(message)
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        own = itertools.takewhile(lambda frame: frame.f_code.co_filename == __file__, frames)
        warnings.warn(message, stacklevel=1 + len(list(own)))


def open_onnx(path: Any, /, *args: Any, **kwargs: Any) -> Computation:
    """Records an ONNX file or a `ModelProto` as PyTorch ops, each with its node as its source.

    Sizes that the file leaves open are dynamic. Example inputs fix them, as they do for `trace`.
    """
    onnx.require("onnx")
    from explorer.recording.onnx.model import record_onnx

    return Computation(record_onnx(path, args, kwargs))


class Computation(Recorded):
    """A recorded graph with its guards, random ops and writes, not yet compiled for a target."""

    def lower(
        self,
        target: str | Target = "cpu",
        *,
        optimize: bool = True,
        strict: bool = False,
        kernels: Mapping[Any, Any] | None = None,
        schedule: Any = None,
        flags: Sequence[str] = (),
        disable: str | Sequence[str] = (),
        passes: Any = (),
    ) -> Lowered:
        """Compiles for one of `explorer.targets()`, and opens no device.

        `optimize=False` keeps the IR plain; `strict=True` refuses to run an op on the host
        or to pass over a given kernel;
        `kernels` maps an op's name to MLIR text, a `.mlir` file or a Python function;
        `schedule` is a `Schedule`, a transform script or a list; `flags` go to the compiler;
        `disable` names optimizations of ours to leave out, such as "fuse-attention";
        `passes` is a list of `Rewrite`s and of functions of a graph, which run before ours.
        """
        target, recording = with_flags(find_target(target), flags), self.recording
        options = Options.checked(target, optimize, strict, kernels, disable, passes)
        options = replace(options, schedules=picks.placed(schedule, recording.graph))
        graph = recording.graph
        _warn_or_raise(() if options.passes else options.kernels.unused_in(graph), strict)
        written = {graph.inputs[i]: graph.outputs[o] for o, i in recording.writes.items()}
        graph = replace(
            graph, constants=frozenset(recording.state.keys() - written), donated=written
        )
        plan = plan_for(graph, target, options, recording.examples)
        if options.passes:  # a kernel may be for an op that a pass makes
            last = [
                graph,
                *(x.after for x in plan.rewrites if x.name in {y.name for y in plan.edits}),
            ]
            _warn_or_raise([*plan.misses.values(), *options.kernels.unused_in(last[-1])], strict)
        warn_of_fallbacks(plan, graph, set())
        return Lowered(self, plan)

    def compile(
        self,
        device: str | Device | None = None,
        *,
        optimize: bool = True,
        strict: bool = False,
        kernels: Mapping[Any, Any] | None = None,
        schedule: Any = None,
        flags: Sequence[str] = (),
        disable: str | Sequence[str] = (),
        passes: Any = (),
    ) -> Program:
        """Lowers for the device's own target, as `lower` does, and loads the result on it."""
        opened = open_device(device)
        lowered = self.lower(
            opened.target,
            optimize=optimize,
            strict=strict,
            kernels=kernels,
            schedule=schedule,
            flags=flags,
            disable=disable,
            passes=passes,
        )
        return lowered.load(opened)

    def __repr__(self) -> str:
        graph = self.recording.graph
        counts = (len(graph.ops), len(graph.inputs), len(graph.outputs))
        return "<Computation: {} ops, {} inputs, {} outputs>".format(*counts)
