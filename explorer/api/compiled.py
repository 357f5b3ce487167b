"""What can be read of a compile, whether of a traced model or of opened MLIR."""

from __future__ import annotations

import abc
import collections
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from explorer.analysis.ir import edits
from explorer.analysis.ir.program_ir import ProgramIr, SegmentIr
from explorer.analysis.kernels.dispatches import Dispatches
from explorer.analysis.performance.charts import Plot
from explorer.analysis.performance.schedule_picture import picture
from explorer.analysis.tables import plural
from explorer.api.recorded import Recorded
from explorer.api.stage import Stage
from explorer.api.stages import Stages
from explorer.compiler.scheduling.payload import Payload
from explorer.compiler.toolchain import ATEN, TORCH, stages_for
from explorer.errors import DeviceError, ExplorerError
from explorer.execution.plan import CompiledSegment, Plan
from explorer.graph import Graph, Value
from explorer.lowering.schedules.schedule import Schedule, Script
from explorer.runtime import hardware
from explorer.runtime.devices import Device
from explorer.target import Target, cpu

if TYPE_CHECKING:
    from explorer.drawing import Figure


class Compiled(abc.ABC):
    plan: Plan

    @property
    @abc.abstractmethod
    def stages(self) -> Stages:
        """The program at each stage of its compile, down to machine code."""

    @abc.abstractmethod
    def resumed(self, stage: Stage, *args: Any, **options: Any) -> Any:
        """The program that takes up the compile from one of the stages, perhaps revised."""

    @property
    def target(self) -> Target:
        return self.plan.target

    @property
    def flags(self) -> list[str]:
        """Those that were given, beyond the target's own."""
        return list(self.target.user_flags)

    @property
    def schedules(self) -> list[Schedule | Script]:
        return [placed.schedule for placed in self.plan.options.schedules]

    def draw_schedule(self, number: int = 0) -> Plot:
        """One of its schedules, on the first op that it picks: loops, tiles and working sets."""
        if number not in range(len(self.schedules)):
            raise ExplorerError(
                f"This was compiled with {plural(len(self.schedules), 'schedule')}, so it has no "
                f"number {number!r}. Give one with schedule=."
            )
        if isinstance(schedule := self.schedules[number], Script):
            raise ExplorerError("Only an explorer.Schedule can be drawn, and not a script.")
        for compilation in (segment.binary.compilation for segment in self.plan.compiled):
            payload = Payload(compilation.module(compilation.toolchain.linalg_phase))
            for picked in payload.picked(compilation.job.schedules[number]):
                registers = self.target.registers or cpu.TARGET.registers
                return picture(schedule.steps, payload.nests[picked], registers)
        raise ExplorerError("The schedule picks no op.")

    def require_runs_on(self, device: Device) -> None:
        target, reason = self.target, None
        if device.target.toolchain != target.toolchain:
            reason = f"was compiled for {target.name}, not for {device.name}"
        elif device.target != target:
            reasons = (hardware.obstacle(x.binary.vmfb, device) for x in self.plan.compiled)
            reason = next(filter(None, reasons), None)
        if reason:
            without = " without those flags" if target.user_flags else ""
            raise DeviceError(f"The program {reason}. Use compile({device.name!r}){without}.")

    @property
    def dispatches(self) -> Dispatches:
        """The launches of fused kernels, in order."""
        return self.stages.dispatches

    @property
    def fallbacks(self) -> dict[str, int]:
        """The ops whose arithmetic the host does in place of the device, and how many of each."""
        return dict(collections.Counter(self.plan.graph.ops[h].name for h in self.plan.fallbacks))


def resumed_plan(plan: Plan, stage: Stage) -> Plan:
    """With the binaries that the stage's modules compile to."""
    modules, phase, graph = iter(stage.ir.modules), stage.ir.spec.phase, stage.ir.program.graph
    segments = (
        replace(x, binary=edits.resumed(x.binary.compilation, phase, next(modules), graph))
        if isinstance(x, CompiledSegment)
        else x
        for x in plan.segments
    )
    return replace(plan, segments=tuple(segments))


def _made_at_load(graph: Graph, names: Mapping[Value, str]) -> dict[Value, tuple[str, ...]]:
    """The names of the weights behind each value that was folded or packed."""
    behind: dict[Value, tuple[str, ...]] = {x: (names[x],) for x in graph.inputs}
    for op in graph.ops:
        own = tuple(dict.fromkeys(name for x in op.operands for name in behind[x]))
        behind.update(dict.fromkeys(op.results, own))
    return {x: behind[x] for x in graph.outputs}


class CompiledGraph(Compiled):
    """Of a computation."""

    def __init__(self, computation: Recorded, plan: Plan) -> None:
        self.computation, self.recording, self.plan = computation, computation.recording, plan
        self._parts = [
            SegmentIr(x.binary.compilation, x.graph, x.rewrites)
            if isinstance(x, CompiledSegment)
            else x
            for x in plan.each_call
        ]
        self._stages: tuple[list[str], Stages] | None = None

    @property
    def graph(self) -> Graph:
        """The recorded graph, with today's names and each op's tier."""
        graph = self.plan.with_tiers(self.computation.graph)
        return replace(graph, constants=self.plan.graph.constants)

    @property
    def stages(self) -> Stages:
        """Made anew after a rename. What was compiled and parsed is in the parts, and stays."""
        names = [parameter.name for parameter in self.computation.parameters]
        if self._stages is None or self._stages[0] != names:
            plan, graph = self.plan, self.graph
            inputs = dict(zip(graph.inputs, plan.graph.inputs, strict=False))
            named = dict(zip(plan.graph.inputs, names, strict=False))
            made = _made_at_load(plan.at_load, named)
            program = ProgramIr(
                graph,
                self.target,
                self._parts,
                named | {x: f"{own[0] if own else 'constant'}@load" for x, own in made.items()},
                frozenset((*(inputs[weight] for weight in graph.weights), *made)),
                tuple(plan.values[output] for output in plan.graph.outputs),
                plan.rewrites,
                callers=self.recording.signature.source.stack,
                made_from=made,
                folded=plan.folded,
                misses=plan.misses,
            )
            specs = [ATEN, TORCH, *stages_for(self.target, bool(plan.options.schedules))]
            self._stages = names, Stages(program, specs, self.resumed, self.draw)
        return self._stages[1]

    def debug_string(self) -> str:
        """The computation's debug string, with the tier of each op that is not compiled."""
        return str(self.computation.debug_text(self.graph))

    def draw(self, **options: Any) -> Figure:
        """As `Computation.draw`, with tiers marked. `overlay="fusion"` shows the dispatches."""
        return self.computation.draw_graph(self.graph, lambda: self.dispatches, **options)

    @property
    def _summary(self) -> str:
        fallbacks = len(self.plan.fallbacks)
        on_host = f", {plural(fallbacks, 'op')} on the host" if fallbacks else ""
        return plural(len(self.plan.compiled), "compiled segment") + on_host
