"""What a program knows of its own compile, and how an edited stage becomes a program again."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from explorer.analysis.ir import edits
from explorer.analysis.ir.segment_ir import Build, Unit
from explorer.analysis.numerics import changes
from explorer.analysis.numerics.changes import History, Step
from explorer.api.computation import Computation
from explorer.api.stage import Stage
from explorer.api.stages import Stages, stage_names
from explorer.compiler import signatures
from explorer.compiler.phases import Compilation
from explorer.errors import ExplorerError
from explorer.execution.plan import CompiledSegment, Plan
from explorer.lowering.mlir_files import plain
from explorer.runtime.devices import Device, open_device
from explorer.runtime.isolated import IsolatedModule

if TYPE_CHECKING:
    from explorer.api.program import Program


class Inspection:
    def __init__(self, computation: Computation, plan: Plan) -> None:
        self._computation, self._plan = computation, plan
        self._units = {
            segment: Unit(Compilation(segment.binary.mlir, segment.binary.flags), segment.graph)
            for segment in plan.compiled
        }
        self._stages: tuple[list[str], Stages] | None = None
        self.history = History(plan)  # of what the playground changed

    def stages(self, program: Program) -> Stages:
        """Made anew after a rename. What was compiled and parsed is in the units, and stays."""
        names = [parameter.name for parameter in self._computation.parameters]
        if self._stages is None or self._stages[0] != names:
            plan, graph = self._plan, program._graph
            inputs = dict(zip(graph.inputs, plan.graph.inputs, strict=True))
            build = Build(
                graph,
                [self._units[x] if isinstance(x, CompiledSegment) else x for x in plan.segments],
                dict(zip(plan.graph.inputs, names, strict=True)),
                frozenset(inputs[weight] for weight in graph.weights),
                tuple(plan.values[output] for output in plan.graph.outputs),
                callers=self._computation._recording.signature.source.stack,
            )
            compile = functools.partial(self._resume, program)
            self._stages = names, Stages(build, stage_names(plan.device), compile, program.draw)
        return self._stages[1]

    def output_names(self) -> list[str]:
        recording, graph = self._computation._recording, self._computation._graph
        paths = {
            recording.returned[index]: re.sub(r"\['(\w+)'\]", r".\1", path)
            for index, path in recording.paths("output").items()
        }
        return [
            f"write to {graph.names[graph.inputs[recording.writes[index]]]}"
            if index in recording.writes
            else paths.get(output, f"output {index}")
            for index, output in enumerate(graph.outputs)
        ]

    def _resume(
        self, program: Program, stage: Stage, device: str | Device | None = None, **options: Any
    ) -> Program:
        plan = self._plan
        if options or (device is not None and open_device(device) is not plan.device):
            raise ExplorerError(
                f"A program's stage compiles for {plan.device.name} with that program's options. "
                "For others, compile the computation again and take its stage."
            )
        units, segments = {}, {}
        for segment, module in zip(plan.compiled, stage._modules(), strict=True):
            earlier = self._units[segment].compilation
            compilation, binary = edits.resumed(earlier, stage._phase, module, program._graph)
            functions = signatures.public_functions(earlier.text("start"))
            isolated = IsolatedModule(binary.vmfb, plan.device, functions)
            segments[segment] = replace(segment, binary=binary, module=isolated)
            units[segments[segment]] = Unit(compilation, segment.graph)
        parts = tuple(segments[x] if isinstance(x, CompiledSegment) else x for x in plan.segments)
        resumed = type(program)(self._computation, replace(plan, segments=parts))
        resumed._state = list(program._state)
        resumed._inspection._units = units
        made = (functools.partial(_steps_to, revised) for revised in stage._revisions())
        resumed._inspection.history = History(self.history.original, (*self.history.changes, *made))
        return resumed


def _steps_to(stage: Stage) -> list[Step]:
    """From the stage that this one is a revision of."""
    assert stage._revision
    parent, text = stage._revision.parent, stage._revision.text

    def part(text_of: Callable[[], str]) -> Plan:
        return parent.edit(text_of()).compile()._plan

    parts = [] if text is None else list(changes.partial_edits(parent._page, plain(text)))
    steps = [Step(handles, functools.partial(part, x), True) for handles, x in parts[:-1]]
    rest = parts[-1][0] if parts else changes.changed_handles(parent._page, stage._page)
    return [*steps, Step(rest, lambda: stage.compile()._plan, text is not None)]
