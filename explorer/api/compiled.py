"""What a Lowered and a Program share: all that can be read of a compile without running it."""

from __future__ import annotations

import abc
import collections
from typing import TYPE_CHECKING, Any

from explorer.analysis.ir.program_ir import SegmentIr
from explorer.analysis.kernels.dispatches import Dispatches
from explorer.analysis.performance.charts import Plot
from explorer.analysis.performance.program_cost import Cost
from explorer.analysis.performance.schedule_picture import picture
from explorer.analysis.tables import plural
from explorer.api.recorded import Recorded
from explorer.api.stage import Stage
from explorer.api.stages import Stages
from explorer.api.unit import Unit
from explorer.compiler.scheduling.payload import Payload
from explorer.compiler.toolchain import stages_for
from explorer.errors import DeviceError, ExplorerError
from explorer.execution.plan import CompiledSegment, Plan
from explorer.graph import Graph
from explorer.lowering.schedules.schedule import Schedule, Script
from explorer.runtime import hardware
from explorer.runtime.devices import Device
from explorer.target import Target, cpu

if TYPE_CHECKING:
    from explorer.drawing import Figure


class NoRecordedOps(ExplorerError, AttributeError):
    pass


class Compiled(abc.ABC):
    def __init__(self, unit: Unit, plan: Plan) -> None:
        self.unit, self.recording, self.plan = unit, unit.recording, plan
        self._parts = [
            SegmentIr(x.binary.compilation, x.graph, x.rewrites)
            if isinstance(x, CompiledSegment)
            else x
            for x in plan.each_call
        ]
        self._stages: tuple[list[str], Stages] | None = None

    @abc.abstractmethod
    def resumed(self, stage: Stage, device: str | Device | None = None, **options: Any) -> Any:
        """Returns the program that resumes the compile from a stage, which may be edited."""

    @property
    def computation(self) -> Recorded:
        if not isinstance(self.unit, Recorded):
            raise NoRecordedOps(
                "This needs recorded PyTorch ops, and the program was compiled from opened MLIR."
            )
        return self.unit

    @property
    def graph(self) -> Graph:
        """The ops that were compiled, with the current names and each op's tier."""
        return self.unit.planned_graph(self.plan)

    @property
    def stages(self) -> Stages:
        """The program at each stage of its compile, down to machine code."""
        names = self.unit.input_names()
        if self._stages is None or self._stages[0] != names:  # the parts keep their parsed IR
            later = stages_for(self.target, bool(self.plan.options.schedules))
            program = self.unit.program_ir(self.plan, self._parts)
            specs = [*self.unit.first_stages, *later]
            self._stages = names, Stages(program, specs, self.resumed, self.draw)
        return self._stages[1]

    def debug_string(self) -> str:
        """Returns the computation's debug string, with the tier of each op that is not compiled."""
        return str(self.computation.debug_text(self.graph))

    def draw(self, **options: Any) -> Figure:
        """Draws as `Computation.draw` does, with tiers. `overlay="fusion"` shows the dispatches."""
        return self.unit.draw_graph(self.graph, lambda: self.dispatches, **options)

    @property
    def target(self) -> Target:
        return self.plan.target

    @property
    def flags(self) -> list[str]:
        """The compiler flags that the user gave, beyond the target's own."""
        return list(self.target.user_flags)

    @property
    def schedules(self) -> list[Schedule | Script]:
        return [placed.schedule for placed in self.plan.options.schedules]

    def draw_schedule(self, number: int = 0) -> Plot:
        """Draws a schedule on the first op that it picks: loops, tiles and working sets."""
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
            reasons = (hardware.incompatibility(x.binary.code, device) for x in self.plan.compiled)
            reason = next(filter(None, reasons), None)
        if reason:
            without = " without those flags" if target.user_flags else ""
            raise DeviceError(f"The program {reason}. Use compile({device.name!r}){without}.")

    @property
    def dispatches(self) -> Dispatches:
        """The launches of fused kernels, in order."""
        return self.stages.dispatches

    def cost(self, /, *args: Any, **kwargs: Any) -> Cost:
        """Returns the FLOPs, bytes moved and peak memory of a call, without running anything.

        Only the inputs' sizes count, so they may be on "meta". With none, they are the traced ones.
        """
        computation = self.computation
        sizes = computation.bind(args, kwargs).sizes if args or kwargs else {}
        program = computation.program_ir(self.plan, self._parts)
        return Cost.of(program, self.plan, self.recording, sizes)

    @property
    def fallbacks(self) -> dict[str, int]:
        """The ops whose arithmetic the host does in place of the device, and how many of each."""
        return dict(collections.Counter(self.plan.graph.ops[h].name for h in self.plan.fallbacks))

    @property
    def _summary(self) -> str:
        if functions := [name for x in self.plan.compiled for name in x.functions or ()]:
            return ", ".join(functions)
        fallbacks = len(self.plan.fallbacks)
        on_host = f", {plural(fallbacks, 'op')} on the host" if fallbacks else ""
        return plural(len(self.plan.compiled), "compiled segment") + on_host
