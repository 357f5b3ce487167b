"""Compile options for the lazy device and `torch.compile`, which apply them to many graphs."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from explorer.analysis.ir import picks
from explorer.compiler.flags import with_flags
from explorer.compiler.scheduling.pipeline import matches_nothing
from explorer.errors import DeviceError, ScheduleError
from explorer.execution.plan import Options, Plan
from explorer.execution.plan_cache import plan_for
from explorer.graph import Graph, Sizes
from explorer.lowering.schedules.schedule import Placed, Schedule, Script, schedules_of
from explorer.lowering.user_passes.running import name_of
from explorer.runtime import hardware
from explorer.runtime.devices import Device
from explorer.target import Target

# The passes and schedules, by id, that have applied to a graph or have been warned of. One that is
# meant for the forward graph will miss the backward graph, and that deserves no warning.
_accounted_for: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class StepOptions:
    options: Options = field(default_factory=Options)
    schedules: tuple[Schedule | Script, ...] = ()
    flags: tuple[str, ...] = ()

    @classmethod
    def checked(
        cls, target: Target, *, schedule: Any = None, flags: Any = (), **options: Any
    ) -> StepOptions:
        """Takes the options of `Computation.compile`."""
        own = with_flags(target, flags).user_flags
        return cls(Options.checked(target, **options), tuple(schedules_of(schedule)), own)

    def plan(
        self,
        graph: Graph,
        device: Device,
        examples: Sizes | None = None,
        lifted: Collection[int] = (),
        target: Target | None = None,
    ) -> Plan:
        """Plans the graph for `target`, by default the device's, with the schedules that pick
        something in it."""
        options = replace(self.options, schedules=tuple(self._placed(graph)))
        steered = with_flags(target or device.target, self.flags)
        plan = plan_for(graph, steered, options, examples, lifted)
        for segment in plan.compiled if self.flags else ():
            if reason := hardware.incompatibility(segment.binary.code, device):
                raise DeviceError(f"The graph {reason}. Leave out those flags.")
        return plan

    def lenient(self) -> StepOptions:
        return replace(self, options=replace(self.options, strict=False))

    def warn_of_misses(self, plan: Plan) -> None:
        """Warns once of a pass or a schedule that finds nothing in the first graph that it sees."""
        for each in (*self.options.passes, *self.schedules):
            if _accounted_for.get(id(each)) is not each:
                with contextlib.suppress(TypeError):  # an object with __slots__
                    _accounted_for[id(each)] = each
                if miss := _miss(each, plan):
                    warnings.warn(f"{miss}\nIt is still tried on later graphs.", stacklevel=2)

    def _placed(self, graph: Graph) -> Iterator[Placed]:
        for schedule in self.schedules:
            with contextlib.suppress(ScheduleError):
                yield replace(picks.placed(schedule, graph)[0], is_required=False)


def _miss(each: Any, plan: Plan) -> str:
    """Returns why a pass or a schedule did nothing in the plan, or nothing if it did."""
    if not isinstance(each, Schedule | Script):
        return plan.misses.get(name_of(each), "")
    steps = (step for x in plan.compiled for step in x.binary.compilation.steps())
    if any(plan.options.schedules[number].schedule == each for number, _ in steps):
        return ""
    try:
        return str(matches_nothing(picks.placed(each, plan.graph)[0]))
    except ScheduleError as error:
        return str(error)
