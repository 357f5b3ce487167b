"""Opened MLIR, compiled for a device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from explorer.analysis.ir import edits
from explorer.analysis.ir.segment_ir import Unit
from explorer.analysis.kernels.dispatches import Dispatches
from explorer.analysis.numerics.closeness import tolerance_for
from explorer.analysis.numerics.verify import Verification
from explorer.api.stage import Stage
from explorer.api.stages import Stages, stage_names
from explorer.compiler import signatures
from explorer.compiler.phases import Compilation
from explorer.compiler.signatures import Signature, Type
from explorer.errors import DeviceError, ExplorerError, GuardError
from explorer.graph import TensorType
from explorer.runtime.devices import Device, open_device
from explorer.runtime.isolated import IsolatedModule
from explorer.target import as_optimize

_EXAMPLE_SIZE = 8


class MlirProgram:
    """Calls the first public function that takes the arguments, in a child process."""

    device: Device
    _functions: dict[str, Signature]

    def __init__(
        self,
        stage: Stage,
        device: str | Device | None = None,
        *,
        optimize: bool = True,
        _origin: MlirProgram | None = None,
    ) -> None:
        (module,), (unit,) = stage._modules(), stage._build.units
        self._stage, self._origin, self._optimize = stage, _origin, optimize
        if _origin:
            self.device, self._functions = _origin.device, _origin._functions
            earlier, phase = unit.compilation, stage._phase
        else:
            self._functions = _functions_of(stage)
            needs_upstream = module.upstream or "memref<" in module.text
            self.device = open_device(device or ("mlir-jit" if needs_upstream else None))
            flags = self.device.target.flags_for(as_optimize(optimize))
            if "!torch." not in module.text:
                flags = tuple(flag for flag in flags if not flag.startswith("--iree-input-type"))
            earlier, phase = Compilation(module.text, flags), "start"
        compilation, binary = edits.resumed(earlier, phase, module, stage._build.graph)
        self._module = IsolatedModule(binary.vmfb, self.device, self._functions)
        compiled = Unit(compilation, unit.graph, unit.function)
        compiled.adopt("start", unit.listing("start") if phase != "start" else stage._listings[0])
        self._build = replace(stage._build, parts=[compiled])

    @functools.cached_property
    def stages(self) -> Stages:
        names = ("mlir", *stage_names(self.device)[2:])
        return Stages(self._build, names, functools.partial(MlirProgram, _origin=self))

    @property
    def dispatches(self) -> Dispatches:
        return self.stages._dispatches

    def example_inputs(self) -> list[Any]:
        """For the first function, the same each time. Integers are 0 or 1: safe as indices."""
        generator = torch.Generator().manual_seed(0)

        def example(type: Type) -> Any:
            dtype = type.dtype or torch.float32
            shape = [_EXAMPLE_SIZE if size is None else size for size in type.shape or ()]
            values = torch.randn(shape, generator=generator, device="cpu")
            tensor = (values if dtype.is_floating_point else values > 0).to(dtype)
            return tensor if type.shape is not None else abs(tensor.item())

        return [example(type) for type in next(iter(self._functions.values())).parameters]

    def __call__(self, *args: Any) -> Any:
        results = self._results(args)
        return results[0] if len(results) == 1 else tuple(results)

    def verify(self, *args: Any) -> Verification:
        """Against the MLIR as it was opened. That itself is checked against the other compiler."""
        if self._origin:
            return self._compared(self._origin, "the unedited program", args)
        opened = self._stage
        while opened._revision:
            opened = opened._revision.parent
        if opened is not self._stage:
            original = MlirProgram(opened, self.device, optimize=self._optimize)
            return self._compared(original, "the MLIR as it was opened", args)
        other = "cpu" if self.device.target.toolchain == "upstream" else "mlir-jit"
        try:
            reference = MlirProgram(opened, other)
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
        return f"<MlirProgram for {self.device.name}: {', '.join(self._functions)}>"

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
        for name, signature in self._functions.items():
            if _takes(signature, given):
                return self._module.invoke(name, given)
        offered = "".join(
            f"\n  @{name}({', '.join(type.text for type in signature.parameters)})"
            for name, signature in self._functions.items()
        )
        came = ", ".join(str(TensorType.of(x)) if torch.is_tensor(x) else repr(x) for x in given)
        raise GuardError(f"No function takes ({came}). There are:{offered}")


def _functions_of(stage: Stage) -> dict[str, Signature]:
    """The LLVM dialect has taken a function's tensors apart, so an earlier revision tells them."""
    (module,) = stage._modules()
    if functions := signatures.public_functions(*module):
        return functions
    if "llvm.func" not in module.text or not stage._revision:
        raise ExplorerError("This MLIR has no public func.func to run.")
    if "_mlir_ciface_" not in module.text:
        raise ExplorerError(
            "Python can call a function of the LLVM dialect only through its C interface. Apply "
            "llvm-request-c-wrappers before the conversion to LLVM."
        )
    return _functions_of(stage._revision.parent)


def _as_tensor(argument: Any) -> torch.Tensor:
    try:
        return torch.as_tensor(argument).detach().cpu().contiguous()
    except (TypeError, ValueError, RuntimeError):
        raise GuardError(
            f"MLIR takes tensors and numbers, not a {type(argument).__name__}."
        ) from None


def _takes(signature: Signature, arguments: Sequence[Any]) -> bool:
    def fits(type: Type, given: Any) -> bool:
        if type.shape is None or not isinstance(given, torch.Tensor):
            is_number = type.shape is None and isinstance(given, int | float)
            return (
                is_number
                and type.dtype is not None
                and (type.dtype.is_floating_point or isinstance(given, int))
            )
        sizes_fit = all(size in (None, n) for size, n in zip(type.shape, given.shape, strict=False))
        return given.dtype == type.dtype and given.dim() == len(type.shape) and sizes_fit

    return len(arguments) == len(signature.parameters) and all(
        map(fits, signature.parameters, arguments)
    )
