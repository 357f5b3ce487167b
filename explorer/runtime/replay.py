"""Makes the calls of a call log again, and compares their results with the logged ones."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from explorer.errors import DeviceError, ExplorerError
from explorer.graph import TensorType
from explorer.runtime import call_log, hardware, stored
from explorer.runtime.buffers import Buffer
from explorer.runtime.context import Context
from explorer.runtime.devices import Device, open_device
from explorer.runtime.modules import LoadedModule

# Relative and absolute. Devices sum in different orders, so floats agree only so far.
_TOLERANCES = {
    torch.bfloat16: (4e-2, 1e-2),
    torch.float16: (5e-3, 2e-3),
    torch.float32: (1e-4, 1e-5),
    torch.float64: (1e-9, 1e-11),
}


@dataclass
class Report:
    matched: int = 0  # calls
    largest_difference: float = 0.0  # among those
    difference: str = ""  # an account of the first call that differs
    devices: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)


def replay(
    folder: Path, device: str | None = None, rtol: float | None = None, atol: float | None = None
) -> Report:
    """Replays a folder's logs. Each call gets its logged arguments, so errors do not spread."""
    logs = sorted(folder.glob(call_log.LOG_FILES))
    if not logs:
        raise ExplorerError(
            f"{folder} holds no call log. Record one with explorer.record_calls(folder), or with "
            "IREE_SAVE_CALLS=folder."
        )
    report = Report()
    chosen = open_device(device) if device else None
    if chosen:
        chosen.require_vmfb()
    with call_log.paused():
        for path in logs:
            if not report.difference:
                _Replay(path, chosen, (rtol, atol), report).run()
    return report


class _Replay:
    def __init__(
        self, path: Path, device: Device | None, tolerance: Sequence[float | None], report: Report
    ) -> None:
        self._path, self._device, self._tolerance, self._report = path, device, tolerance, report
        self._modules: dict[int, LoadedModule] = {}
        self._line = 0

    def run(self) -> None:
        begun = {}
        try:
            for event in self._events():
                if event["event"] == "load":
                    self._load(event)
                elif event["event"] == "call":
                    begun[event["call"]] = event
                elif not self._matches(begun.pop(event["call"]), event):
                    return
        except OSError as error:
            raise ExplorerError(f"{self._path} cannot be replayed: {error}.") from None
        except (KeyError, TypeError, ValueError) as error:
            raise ExplorerError(
                f"Line {self._line} of {self._path} is damaged ({error!r}). Record it again."
            ) from None
        for call in begun.values():
            self._report.notes.append(f"{self._title(call)} never returned, and is left out.")

    def _events(self) -> Iterator[dict[str, Any]]:
        with self._path.open("rb") as file:
            for self._line, text in enumerate(file, 1):
                if not text.endswith(b"\n"):
                    self._report.notes.append(
                        f"{self._path.name} is cut short in line {self._line}."
                    )
                elif self._line == 1:
                    header = json.loads(text)
                    stored.require_format(header, call_log.FORMAT, call_log.VERSION, self._path)
                else:
                    yield json.loads(text)

    def _load(self, event: dict[str, Any]) -> None:
        device = self._device or open_device(event["device"])
        label = f"Module {event['module']} ({event['name']})"
        vmfb = self._data(event["vmfb"])
        is_elsewhere = device.name != event["device"]
        is_other_gpu = device.target.gpu and device.description != event["hardware"]
        if event["mlir"] and (
            is_elsewhere or is_other_gpu or hardware.incompatibility(vmfb, device)
        ):
            mlir = self._data(event["mlir"]).decode()
            try:
                vmfb = stored.compile_again(mlir, device.target, event["optimize"]).code
            except ExplorerError as error:
                raise ExplorerError(
                    f"{label} does not compile for {device.name}: {error}"
                ) from None
            if not is_elsewhere:
                self._report.notes.append(f"{label} is compiled again, for this hardware.")
        elif reason := hardware.incompatibility(vmfb, device):
            raise DeviceError(
                f"{label} {reason}, and the log has no MLIR for a module from load_vmfb(). "
                f"Replay it where it was recorded, on {event['device']}."
            )
        first = self._modules.get(event["context"])
        context = first.context if first else Context(device)
        self._modules[event["module"]] = LoadedModule(vmfb, device, None, context, label)
        self._report.devices.add(device.name)

    def _matches(self, call: dict[str, Any], outcome: dict[str, Any]) -> bool:
        module = self._modules[call["module"]]
        arguments = [self._value(argument) for argument in call["arguments"]]
        expected = [self._value(result) for result in outcome.get("results", ())]
        dtypes = [x.dtype if isinstance(x, Buffer) else None for x in expected]
        try:
            results = module.call(call["function"], arguments, dtypes)
        except ExplorerError as error:
            problems = [] if outcome["event"] == "error" else [f"it now fails: {error}"]
        else:
            if outcome["event"] == "error":
                problems = [f"it now returns, where it failed with: {outcome['message']}"]
            else:
                pairs = enumerate(zip(results, expected, strict=True))
                found = ((i, self._compare(*pair)) for i, pair in pairs)
                problems = [f"result {i} {problem}" for i, problem in found if problem]
        if problems:
            title = f"{self._title(call)} differs on {module.device.name}:"
            self._report.difference = "\n  ".join([title, *problems])
        self._report.matched += not problems
        return not problems

    def _compare(self, result: Any, logged: Any) -> str:
        actual, expected = _as_tensor(result), _as_tensor(logged)
        type = TensorType.of(expected)
        if TensorType.of(actual) != type:
            return f"is {TensorType.of(actual)}, and was {type}"
        precision = torch.float32 if isinstance(logged, float) else expected.real.dtype
        if usual := _TOLERANCES.get(precision):
            rtol, atol = (
                u if t is None else t for t, u in zip(self._tolerance, usual, strict=True)
            )
            wide = torch.promote_types(expected.dtype, torch.float64)
            actual, expected = actual.to(wide), expected.to(wide)
            wrong = ~torch.isclose(actual, expected, rtol, atol, equal_nan=True)
            if wrong.numel() and not wrong.any():
                largest = (actual - expected).abs().nan_to_num(0).max().item()
                self._report.largest_difference = max(self._report.largest_difference, largest)
        else:
            wrong = actual != expected
        if not wrong.any():
            return ""
        place = tuple(wrong.nonzero()[0].tolist())
        now, then = (format(x[place].item(), ".9" if usual else "") for x in (actual, expected))
        return (
            f"({type}) differs in {int(wrong.sum())} of {wrong.numel()} elements; the first, at "
            f"{list(place)}, is {now} and was {then}"
        )

    def _title(self, call: dict[str, Any]) -> str:
        module = self._modules[call["module"]].image.vm_module.name
        return (
            f"Call {call['call']} of {self._path.name} "
            f"({module}.{call['function']}, in module {call['module']})"
        )

    def _value(self, value: dict[str, Any]) -> Buffer | int | float:
        if "tensor" not in value:
            return float(value["float"]) if "float" in value else int(value["int"])
        tensor = stored.tensors_from_bytes(self._data(value["tensor"]))["data"]
        return Buffer(stored.restored(tensor, stored.dtype_named(value["dtype"])))

    def _data(self, name: str) -> bytes:
        path = self._path.parent / call_log.DATA_FOLDER / Path(name).name
        data = path.read_bytes() if path.is_file() else b""
        if stored.digest(data) != path.stem:
            raise ExplorerError(
                f"{path}, which line {self._line} of {self._path.name} needs, is missing, "
                f"truncated or damaged. The {self._report.matched} calls before it match."
            )
        return data


def _as_tensor(value: Buffer | int | float) -> torch.Tensor:
    if isinstance(value, Buffer):
        return value.to_host()
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
