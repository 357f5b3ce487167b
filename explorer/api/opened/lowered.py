"""Opened MLIR, compiled for a target."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from explorer.analysis.ir.program_ir import SegmentIr
from explorer.api.compiled import Compiled, resumed_plan
from explorer.api.stage import Stage
from explorer.api.stages import Stages
from explorer.compiler import signatures
from explorer.compiler.compilation import Binary, Compilation
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.signatures import Functions
from explorer.compiler.toolchain import OPENED, Job, stages_for
from explorer.errors import ExplorerError
from explorer.execution.plan import CompiledSegment, Options, Plan
from explorer.runtime.devices import Device, open_device
from explorer.target import Target

if TYPE_CHECKING:
    from explorer.drawing import Figure

_INPUT_TYPE = "--iree-input-type="


def default_device(*modules: MlirModule) -> str | None:
    return None if all(module.suits_iree for module in modules) else "mlir-jit"


def job_for(module: MlirModule, target: Target, options: Options) -> Job:
    """IREE tells any other dialect by itself."""
    flags = target.flags_for(options.optimize)
    if module.is_onnx:
        flags = tuple(f"{_INPUT_TYPE}onnx" if x.startswith(_INPUT_TYPE) else x for x in flags)
    elif "!torch." not in module.text:
        flags = tuple(flag for flag in flags if not flag.startswith(_INPUT_TYPE))
    return Job(module, target, flags, schedules=options.schedules)


class LoweredMlir(Compiled):
    """It has a program's stages, dispatches and figures, and needs no hardware."""

    def __init__(self, stage: Any, unit: Stage, plan: Plan, function: str | None) -> None:
        """The `unit` is the one module of the opened `stage` that the plan was compiled from."""
        self.stage, self.unit, self.plan, self.function = stage, unit, plan, function
        self.functions = _functions_of(unit)

    @classmethod
    def of(
        cls,
        stage: Stage,
        unit: Stage,
        target: Target,
        options: Options,
        function: str | None,
        vmfb: bytes = b"",
    ) -> LoweredMlir:
        """It is compiled now, unless its `vmfb` is given."""
        (module,), graph = unit.ir.modules, unit.ir.program.graph
        binary = Binary(Compilation(job_for(module, target, options)), vmfb)
        lowered = cls(
            stage, unit, Plan(target, options, graph, (CompiledSegment(graph, binary),)), function
        )
        lowered.plan = lowered.plan if vmfb else resumed_plan(lowered.plan, unit)
        return lowered

    def load(self, device: str | Device | None = None) -> Any:
        """By default, on the device that has the target's name."""
        self.require_runs_on(opened := open_device(device or self.target.name))
        return self.stage.loaded(self, opened)

    def resumed(self, stage: Stage, *args: Any) -> Any:  # type: ignore[override]
        return self.load(*args).resumed(stage)

    @functools.cached_property
    def stages(self) -> Stages:  # type: ignore[override]
        program, compilation = self.unit.ir.program, self.plan.compiled[0].binary.compilation
        function = "main" if "main" in self.functions else next(iter(self.functions))
        segment = SegmentIr(compilation, program.graph, function=function)
        specs = [OPENED, *stages_for(self.target, bool(self.plan.options.schedules))]
        return Stages(replace(program, parts=[segment]), specs, self.resumed)

    def draw(self, **options: Any) -> Figure:
        """As the stage's own. `overlay="fusion"` shows the dispatches."""
        return self.stage.draw(self.function, dispatches=lambda: self.dispatches, **options)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {self.target.name}: {', '.join(self.functions)}>"


def _functions_of(stage: Stage) -> Functions:
    """The LLVM dialect has taken a function's tensors apart, so an earlier revision tells them."""
    (module,) = stage.ir.modules
    if functions := signatures.public_functions(module):
        return functions
    if "llvm.func" not in module.text or not stage.revision:
        private = " Choose one with function=." if "func.func" in module.text else ""
        raise ExplorerError(f"This MLIR has no public func.func to run.{private}")
    if "_mlir_ciface_" not in module.text:
        raise ExplorerError(
            "Python can call a function of the LLVM dialect only through its C interface. Apply "
            "llvm-request-c-wrappers before the conversion to LLVM."
        )
    return _functions_of(stage.revision.original)
