"""Opened MLIR or ONNX, loaded on a device."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from explorer.analysis.numerics.closeness import tolerance_for
from explorer.analysis.numerics.edit_bisection import EditHistory, GuiltyEdit, Outputs
from explorer.analysis.numerics.verify import Verification
from explorer.analysis.performance.profile import Profile
from explorer.analysis.performance.timing import measure_module
from explorer.api import revisions
from explorer.api.compiled import resumed_plan
from explorer.api.opened import calls, onnx_runtime, saving
from explorer.api.opened.lowered import LoweredMlir
from explorer.api.stage import Stage
from explorer.compiler.signatures import FunctionType
from explorer.errors import DeviceError, ExplorerError
from explorer.runtime import loading
from explorer.runtime.devices import Device


class MlirProgram(LoweredMlir):
    """Each call runs in a child process. What it prints is shown, and kept in `printed`."""

    def __init__(
        self, lowered: LoweredMlir, device: Device, origin: tuple[MlirProgram, Stage] | None = None
    ) -> None:
        """One with an `origin` has taken up that program's compile from that later stage."""
        super().__init__(lowered.stage, lowered.unit, lowered.plan, lowered.function)
        self.device, self._origin, self.printed = device, origin, ""
        self._weights = self.stage.facts.weights
        self._module = loading.load_isolated(self.plan.compiled[0].binary, device, self.functions)
        self._taken = {
            name: FunctionType(parameters[: len(parameters) - len(self._weights)], results)
            for name, (parameters, results) in self.functions.items()
        }

    def resumed(self, stage: Stage) -> MlirProgram:  # type: ignore[override]
        lowered = LoweredMlir(self.stage, self.unit, resumed_plan(self.plan, stage), self.function)
        return MlirProgram(lowered, self.device, (self, stage))

    @property
    def history(self) -> EditHistory:
        """All that stands between the file as it was opened and this program's code."""
        if self._origin:
            return revisions.with_revisions(self._origin[0].history, self._origin[1], Stage.compile)
        opened = self.stage
        while opened.revision:
            opened = opened.revision.original
        history = EditHistory(lambda: self._plainly(opened))
        history = revisions.with_revisions(history, self.stage, self._plainly)
        steps = revisions.of_schedules(self, Stage.compile).changes if self.schedules else ()
        return EditHistory(history.original, (*history.changes, *steps))

    def _plainly(self, stage: Stage) -> MlirProgram:
        optimize = self.plan.options.optimize
        return stage.compile(self.device, optimize=optimize, function=self.function)

    def example_inputs(self) -> list[Any]:
        """For `main`, or else the first function."""
        first = self._taken.get("main") or next(iter(self._taken.values()))
        return calls.examples(first.parameters)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.rehearse(*args, **kwargs)
        finally:
            print(self.printed, end="")

    def rehearse(self, /, *args: Any, **kwargs: Any) -> Any:
        """A call that shows nothing of what it prints."""
        self.printed = ""
        results = self._results(self._given(args, kwargs))
        self.printed = self._module.printed
        return results[0] if len(results) == 1 else tuple(results)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times a warm call and each dispatch, without the start of the process."""
        given = self._given(args, kwargs) or self.example_inputs()
        name, seconds = self._function_for(given), self.plan.compiled[0].binary.seconds
        arguments = [*given, *self._weights]
        return measure_module(self._module, name, arguments, self.dispatches, seconds)

    def time(self, /, *args: Any, **kwargs: Any) -> float:
        """The seconds of a warm call, as in `profile`, and nothing else, so it is quick."""
        given = self._given(args, kwargs) or self.example_inputs()
        return self._module.seconds(self._function_for(given), [*given, *self._weights])

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes all that `explorer.load` needs."""
        if self._origin:
            raise ExplorerError(
                "The program cannot be saved: a later stage of its IR was edited. Save the "
                "original program, and the edited stage's to_string()."
            )
        saving.save(folder, self, self.device)

    def verify(self, /, *args: Any, **kwargs: Any) -> Verification:
        """Against the file as it was opened. That itself is checked against the other compiler,
        and ONNX against ONNX Runtime."""
        opened, facts = self.stage, self.stage.facts
        if self._origin:
            return self._compared(self._origin[0].rehearse, "the unedited program", args, kwargs)
        if facts.onnx_model:
            session = onnx_runtime.session(facts.onnx_model, self._weights)
            return self._compared(session, "ONNX Runtime", args, kwargs)
        if opened.revision or self.schedules:
            original = self.history.original()
            return self._compared(original.rehearse, "the MLIR as it was opened", args, kwargs)
        other = "mlir-jit" if self.device.hal else "cpu"
        try:
            reference = opened.compile(other, function=self.function)
        except ExplorerError as error:
            raise DeviceError(
                f"There is nothing to verify against, as {other} cannot take this MLIR: {error}\n"
                "Use compare(function, *inputs) with a PyTorch function."
            ) from None
        return self._compared(reference.rehearse, other, args, kwargs)

    def compare(self, other: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verification:
        """Against a function, such as a PyTorch model, or another program."""
        if not callable(other):
            raise ExplorerError("compare() takes a function or a program, and then their inputs.")
        device = getattr(other, "device", None)
        label = device.name if isinstance(device, Device) else getattr(other, "__name__", "PyTorch")
        return self._compared(getattr(other, "rehearse", other), label, args, kwargs)

    def _compared(
        self, other: Callable[..., Any], label: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Verification:
        given = self._given(args, kwargs) or self.example_inputs()
        actual, expected = self._results(given), other(*(args if args and not kwargs else given))
        expected = list(expected.values()) if isinstance(expected, Mapping) else expected
        expected = list(expected) if isinstance(expected, tuple | list) else [expected]
        if len(actual) != len(expected):
            raise ExplorerError(
                f"The MLIR has {len(actual)} results, and {label} has {len(expected)}."
            )
        usual = tolerance_for(x.dtype for x in (*given, *actual) if isinstance(x, torch.Tensor))
        names = self.stage.facts.output_names or [f"result {n}" for n in range(len(actual))]
        theirs = map(torch.as_tensor, calls.in_order((), expected, {}))
        outputs = [(*triple, usual) for triple in zip(names, actual, theirs, strict=False)]

        def culprits(differ: Callable[[Outputs, Outputs], bool]) -> list[GuiltyEdit]:
            return self.history.culprits(lambda program: program._results(given), differ)

        return Verification((self.device.name, label), outputs, _edits=(self.plan.graph, culprits))

    def _given(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        graph = self.unit.graph if kwargs else None
        names = [graph.names[x] for x in graph.inputs if x not in graph.weights] if graph else []
        return calls.in_order(names, args, kwargs)

    def _function_for(self, given: Sequence[Any]) -> str:
        name = calls.function_for(self._taken, given)
        calls.require_equal_sizes(self.plan.graph, given)
        return name

    def _results(self, given: Sequence[Any]) -> list[torch.Tensor]:
        return self._module.invoke(self._function_for(given), [*given, *self._weights])
