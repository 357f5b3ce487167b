"""Opened MLIR as a compilation unit: its plan, its signature and what it is verified against."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from explorer.analysis.ir.program_ir import OpenedFile, ProgramIr, SegmentIr
from explorer.analysis.numerics.edit_bisection import EditHistory
from explorer.api import revisions
from explorer.api.examples import random_inputs
from explorer.api.opened import calls
from explorer.api.stage import Stage
from explorer.api.unit import Baseline, BoundCall, Unit
from explorer.compiler import signatures
from explorer.compiler.compilation import Binary, Compilation
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.signatures import Functions, FunctionType
from explorer.compiler.toolchain import OPENED, Job
from explorer.errors import DeviceError, ExplorerError
from explorer.execution.plan import CompiledSegment, HostSegment, Options, Plan
from explorer.execution.run import Executable
from explorer.graph import Graph, Sizes, Value
from explorer.recording import onnx
from explorer.recording.tracing.trace import Recording
from explorer.runtime.buffers import Buffer
from explorer.target import Target

if TYPE_CHECKING:
    from explorer.drawing import Figure

_INPUT_TYPE = "--iree-input-type="


def default_device(*modules: MlirModule) -> str | None:
    return None if all(module.suits_iree for module in modules) else "mlir-jit"


def job_for(module: MlirModule, target: Target, options: Options) -> Job:
    """Returns the compile job. IREE detects any input dialect but torch and ONNX by itself."""
    flags = target.flags_for(options.optimize)
    if module.is_onnx:
        flags = tuple(f"{_INPUT_TYPE}onnx" if x.startswith(_INPUT_TYPE) else x for x in flags)
    elif not module.contents.has_torch_types:
        flags = tuple(flag for flag in flags if not flag.startswith(_INPUT_TYPE))
    return Job(module, target, flags, schedules=options.schedules)


class MlirUnit(Unit):
    first_stages = (OPENED,)
    defaults_to_examples = True

    def __init__(self, stage: Stage, selected: Stage, function: str | None = None) -> None:
        """`selected` is the one module of the opened `stage` that is compiled."""
        assert stage.ir.program.opened
        self.stage, self.selected, self.function = stage, selected, function
        self.facts: OpenedFile = stage.ir.program.opened
        self.functions = _functions_of(selected)
        self._main = "main" if "main" in self.functions else next(iter(self.functions))
        table, weights = selected.ir.program.graph, self.facts.weights
        inputs: Sequence[Value] = table.inputs[len(table.inputs) - len(weights) :]
        self.recording = Recording(table, dict(zip(inputs, weights, strict=True)))
        self._without_weights = {
            name: FunctionType(parameters[: len(parameters) - len(weights)], results)
            for name, (parameters, results) in self.functions.items()
        }

    def plan(self, target: Target, options: Options, code: bytes = b"") -> Plan:
        """Returns a plan of one segment, which is compiled now unless its `code` is given."""
        (module,), table = self.selected.ir.modules, self.recording.graph
        binary = Binary(Compilation(job_for(module, target, options)), code)
        segment = CompiledSegment(table, binary, functions=self.functions)
        plan = Plan(target, options, table, (segment,))
        return plan if code else revisions.resumed_plan(plan, self.selected)

    def planned_graph(self, plan: Plan) -> Graph:
        return self.selected.graph

    def program_ir(self, plan: Plan, parts: Sequence[SegmentIr | HostSegment]) -> ProgramIr:
        segment = SegmentIr(plan.compiled[0].binary.compilation, plan.graph, function=self._main)
        return replace(self.selected.ir.program, parts=[segment])

    def draw_graph(self, graph: Graph, dispatches: Any = None, /, **options: Any) -> Figure:
        return self.stage.draw(self.function, dispatches=dispatches, **options)

    def input_names(self) -> list[str]:
        return list(self.recording.graph.names.values())

    def output_names(self) -> list[str]:
        return list(self.facts.output_names)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> BoundCall:
        graph = self.selected.graph if kwargs else None
        names = [graph.names[x] for x in graph.inputs if x not in graph.weights] if graph else []
        values = calls.in_order(names, args, kwargs)
        function = calls.function_for(self._without_weights, values)
        calls.require_equal_sizes(self.recording.graph, values)
        return BoundCall(values, {}, function)

    def result(self, outputs: Sequence[Buffer], sizes: Sizes, *others: Any, **named: Any) -> Any:
        tensors = tuple(output.to_host() for output in outputs)
        return tensors[0] if len(tensors) == 1 else tensors

    def example_inputs(self) -> list[Any]:
        return random_inputs(self._without_weights[self._main].parameters)

    def baseline(self, code: Executable) -> Baseline:
        """Returns ONNX Runtime for ONNX, the original for edited MLIR, or the other toolchain."""
        if self.facts.onnx_model:
            return Baseline("ONNX Runtime", self._in_onnx_runtime)
        if self.stage.revision or code.plan.options.schedules:
            original = self._compile_alike(code, self._as_opened)
            return Baseline("the MLIR as it was opened", original.dry_run)
        other = "mlir-jit" if code.device.runs_vmfb else "cpu"
        try:
            return Baseline(other, self.stage.compile(other, function=self.function).dry_run)
        except ExplorerError as error:
            raise DeviceError(
                f"There is nothing to verify against, as {other} cannot take this MLIR: {error}\n"
                "Use compare(function, *inputs) with a PyTorch function."
            ) from None

    def _in_onnx_runtime(self, *args: Any) -> list[Any]:
        onnx.require("onnx")
        from explorer.recording.onnx import reference

        inputs = zip(self.input_names(), (*args, *self.facts.weights), strict=True)
        return reference.run(self.facts.onnx_model, dict(inputs))[1]

    def with_own_edits(self, history: EditHistory, code: Executable) -> EditHistory:
        def compile(stage: Stage) -> Executable:
            return self._compile_alike(code, stage).executable

        own = EditHistory(functools.partial(compile, self._as_opened))
        own = revisions.with_revisions(own, self.stage, compile)
        return replace(own, changes=(*own.changes, *history.changes))

    @property
    def _as_opened(self) -> Stage:
        return next((x.revision.original for x in self.stage.revisions() if x.revision), self.stage)

    def _compile_alike(self, code: Executable, stage: Stage) -> Any:
        """Compiles another revision for the same device, with no schedule or flags."""
        optimize = code.plan.options.optimize
        return stage.compile(code.device, optimize=optimize, function=self.function)


def _functions_of(stage: Stage) -> Functions:
    """Returns the public functions. The LLVM dialect passes a memref as pointers and sizes, so its
    signatures come from an earlier revision."""
    (module,) = stage.ir.modules
    if functions := signatures.public_functions(module):
        return functions
    if "llvm.func" not in module.contents.ops or not stage.revision:
        private = " Choose one with function=." if "func.func" in module.contents.ops else ""
        raise ExplorerError(f"This MLIR has no public func.func to run.{private}")
    if not any(x.startswith("_mlir_ciface_") for x in module.contents.symbols):
        raise ExplorerError(
            "Python can call a function of the LLVM dialect only through its C interface. Apply "
            "llvm-request-c-wrappers before the conversion to LLVM."
        )
    return _functions_of(stage.revision.original)
