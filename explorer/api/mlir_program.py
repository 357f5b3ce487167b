"""Opened MLIR, compiled for a device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from explorer.analysis.ir.program_ir import SegmentIr
from explorer.analysis.numerics.closeness import tolerance_for
from explorer.analysis.numerics.verify import Verification
from explorer.api.compiled import Compiled, resumed_plan
from explorer.api.stage import Stage
from explorer.api.stages import Stages
from explorer.compiler import signatures
from explorer.compiler.compilation import Binary, Compilation
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.signatures import Functions, FunctionType
from explorer.compiler.toolchain import OPENED, Job, stages_for
from explorer.errors import DeviceError, ExplorerError, GuardError, Mismatch
from explorer.execution.plan import CompiledSegment, Options, Plan
from explorer.graph import TensorType
from explorer.lowering.syntax import MlirType
from explorer.runtime import loading
from explorer.runtime.devices import Device, open_device
from explorer.target import Target

_EXAMPLE_SIZE = 8


def default_device(module: MlirModule) -> str | None:
    return None if module.suits_iree else "mlir-jit"


def job_for(module: MlirModule, target: Target, optimize: bool) -> Job:
    flags = target.flags_for(optimize)
    if "!torch." not in module.text:
        flags = tuple(flag for flag in flags if not flag.startswith("--iree-input-type"))
    return Job(module, target, flags)


class MlirProgram(Compiled):
    """Calls the first public function that takes the arguments, in a child process."""

    def __init__(
        self, stage: Stage, plan: Plan, device: Device, origin: MlirProgram | None = None
    ) -> None:
        """It takes up the plan's compile from the stage, which is the `origin`'s if it has one."""
        self.stage, self.device, self._origin = stage, device, origin
        self.functions: Functions = origin.functions if origin else _functions_of(stage)
        self.plan = resumed_plan(plan, stage)
        self._module = loading.load_isolated(self.plan.compiled[0].binary, device, self.functions)

    @classmethod
    def of(
        cls, stage: Stage, device: str | Device | None = None, *, optimize: bool = True
    ) -> MlirProgram:
        (module,), graph = stage.ir.modules, stage.ir.program.graph
        opened = open_device(device or default_device(module))
        options = Options.checked(opened.target, optimize)
        unbuilt = Binary(Compilation(job_for(module, opened.target, options.optimize)), b"")
        plan = Plan(opened.target, options, graph, (CompiledSegment(graph, unbuilt),))
        return cls(stage, plan, opened)

    def resumed(self, stage: Stage) -> MlirProgram:  # type: ignore[override]
        return MlirProgram(stage, self.plan, self.device, self)

    @functools.cached_property
    def stages(self) -> Stages:  # type: ignore[override]
        program, compilation = self.stage.ir.program, self.plan.compiled[0].binary.compilation
        segment = SegmentIr(compilation, program.graph, function=program.segments[0].function)
        specs = [OPENED, *stages_for(self.target)]
        return Stages(replace(program, parts=[segment]), specs, self.resumed)

    def example_inputs(self) -> list[Any]:
        """For the first function, the same each time. Integers are 0 or 1: safe as indices."""
        generator = torch.Generator().manual_seed(0)

        def example(type: MlirType) -> Any:
            dtype = type.dtype or torch.float32
            shape = [_EXAMPLE_SIZE if size is None else size for size in type.shape or ()]
            values = torch.randn(shape, generator=generator, device="cpu")
            tensor = (values if dtype.is_floating_point else values > 0).to(dtype)
            return tensor if type.shape is not None else abs(tensor.item())

        return [example(type) for type in next(iter(self.functions.values())).parameters]

    def __call__(self, *args: Any) -> Any:
        results = self._results(args)
        return results[0] if len(results) == 1 else tuple(results)

    rehearse = __call__  # it has no state, and works on copies

    def verify(self, *args: Any) -> Verification:
        """Against the MLIR as it was opened. That itself is checked against the other compiler."""
        if self._origin:
            return self._compared(self._origin, "the unedited program", args)
        opened = self.stage
        while opened.revision:
            opened = opened.revision.original
        if opened is not self.stage:
            original = MlirProgram.of(opened, self.device, optimize=self.plan.options.optimize)
            return self._compared(original, "the MLIR as it was opened", args)
        other = "mlir-jit" if self.device.hal else "cpu"
        try:
            reference = MlirProgram.of(opened, other)
        except ExplorerError as error:
            raise DeviceError(
                f"There is nothing to verify against, as {other} cannot take this MLIR: {error}\n"
                "Use compare(function, *inputs) with a PyTorch function."
            ) from None
        return self._compared(reference, other, args)

    def compare(self, other: Callable[..., Any], /, *args: Any) -> Verification:
        """Against a PyTorch function, or another program."""
        if not callable(other):
            raise ExplorerError("compare() takes a function or a program, and then their inputs.")
        device = getattr(other, "device", None)
        label = device.name if isinstance(device, Device) else getattr(other, "__name__", "PyTorch")
        return self._compared(other, label, args)

    def __repr__(self) -> str:
        return f"<MlirProgram for {self.device.name}: {', '.join(self.functions)}>"

    def _compared(self, other: Callable[..., Any], label: str, args: Sequence[Any]) -> Verification:
        args = args or self.example_inputs()
        actual, expected = self._results(args), other(*args)
        expected = list(expected) if isinstance(expected, tuple | list) else [expected]
        if len(actual) != len(expected):
            raise ExplorerError(
                f"The MLIR has {len(actual)} results, and {label} has {len(expected)}."
            )
        usual = tolerance_for(x.dtype for x in (*args, *actual) if isinstance(x, torch.Tensor))
        pairs = enumerate(zip(actual, expected, strict=True))
        outputs = [(f"result {i}", x, torch.as_tensor(y).detach(), usual) for i, (x, y) in pairs]
        return Verification((self.device.name, label), outputs)

    def _results(self, args: Sequence[Any]) -> list[torch.Tensor]:
        given = [x if isinstance(x, int | float) else _as_tensor(x) for x in args]
        for name, signature in self.functions.items():
            if _takes(signature, given):
                return self._module.invoke(name, given)
        offered = "".join(
            f"\n  @{name}({', '.join(type.text for type in signature.parameters)})"
            for name, signature in self.functions.items()
        )
        came = [TensorType.of(x) if torch.is_tensor(x) else x for x in given]
        mismatch = Mismatch("type", "", [x.parameters for x in self.functions.values()], came)
        message = f"No function takes ({', '.join(map(str, came))}). There are:{offered}"
        raise GuardError(message, [mismatch])


def _functions_of(stage: Stage) -> Functions:
    """The LLVM dialect has taken a function's tensors apart, so an earlier revision tells them."""
    (module,) = stage.ir.modules
    if functions := signatures.public_functions(module):
        return functions
    if "llvm.func" not in module.text or not stage.revision:
        raise ExplorerError("This MLIR has no public func.func to run.")
    if "_mlir_ciface_" not in module.text:
        raise ExplorerError(
            "Python can call a function of the LLVM dialect only through its C interface. Apply "
            "llvm-request-c-wrappers before the conversion to LLVM."
        )
    return _functions_of(stage.revision.original)


def _as_tensor(argument: Any) -> torch.Tensor:
    try:
        return torch.as_tensor(argument).detach().cpu().contiguous()
    except (TypeError, ValueError, RuntimeError):
        message = f"MLIR takes tensors and numbers, not a {type(argument).__name__}."
        raise GuardError(message, [Mismatch("type", "", torch.Tensor, type(argument))]) from None


def _takes(function: FunctionType, arguments: Sequence[Any]) -> bool:
    def fits(type: MlirType, given: Any) -> bool:
        if isinstance(given, torch.Tensor):
            return given.dtype == type.dtype and type.admits(given.shape)
        is_scalar = type.shape is None and type.dtype is not None
        return is_scalar and (isinstance(given, int) or type.element.startswith(("f", "bf")))

    parameters = function.parameters
    return len(arguments) == len(parameters) and all(map(fits, parameters, arguments))
