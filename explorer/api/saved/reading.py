"""Loads a saved program, without tracing, lowering or compiling it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import safetensors

from explorer.api.computation import Computation
from explorer.api.opened import saving
from explorer.api.opened.stage import OpenedStage
from explorer.api.opened.unit import MlirUnit
from explorer.api.program import Program
from explorer.api.saved import constants, folder, kernels, signatures, source_map, structures
from explorer.api.saved.ops import OpReader, Unregistered
from explorer.compiler.compilation import Binary, Compilation
from explorer.compiler.flags import with_flags
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.toolchain import Job
from explorer.errors import CompileError, DeviceError, ExplorerError, ScheduleError
from explorer.execution.plan import CompiledSegment, HostSegment, Options, Plan, Segment
from explorer.execution.run import Executable
from explorer.graph import Argument, Condition, Graph, TensorType, Tier, Value
from explorer.language.codegen.dot_products import dot_dtypes_in
from explorer.lowering.schedules.schedule import Placed
from explorer.lowering.user_passes.running import PassEdit
from explorer.recording import torch_private
from explorer.recording.tracing.trace import ModelFile, Recording
from explorer.recording.tracing.updates import Updates
from explorer.runtime import hardware, stored
from explorer.runtime.devices import Device, open_device
from explorer.target import Target

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, safetensors.SafetensorError)


def load(
    path: str | os.PathLike[str], /, device: str | Device | None = None, *, recompile: bool = False
) -> Program:
    """Loads the program that `Program.save` wrote, on the device that it was compiled for.

    Binaries that the device cannot run are refused. With `recompile=True`, the saved MLIR is
    compiled for it instead.
    """
    try:
        with torch_private.plain_eager():
            saved = folder.Folder(folder.as_path(path))
            opened = open_device(device) if device else _saved_device(saved)
            if saved.manifest.get("kind") == saving.KIND:
                return _of_opened_file(saved, opened, recompile)
            return _Reader(saved, opened, recompile).program()
    except OSError as error:
        raise ExplorerError(f"The program in {path} cannot be read: {error}.") from None
    except _MALFORMED as error:
        raise ExplorerError(
            f"The program in {path} is not well formed ({error!r}). Save it again."
        ) from error


def _saved_device(saved: folder.Folder) -> Device:
    name = saved.manifest["device"]
    try:
        return open_device(name)
    except DeviceError as error:
        raise DeviceError(
            f"The program in {saved.path} was compiled for {name}. {error} Or use "
            'load(folder, "cpu", recompile=True).'
        ) from None


def _require_runnable(saved: folder.Folder, vmfb: bytes, device: Device) -> None:
    name = saved.manifest["device"]
    reason: str | None = f"was compiled for the {name} device, not for {device.name}"
    if name.partition(":")[0] == device.target.name:
        reason = hardware.incompatibility(vmfb, device)
    if reason:
        raise DeviceError(
            f"The program in {saved.path} {reason} (it was saved on {saved.manifest['hardware']}). "
            f'To compile its MLIR here, use load(folder, "{device.name}", recompile=True).'
        )


def _of_opened_file(saved: folder.Folder, device: Device, recompile: bool) -> Program:
    files = saved.read_all()
    module, table, facts, data = saving.read(files)
    stage, vmfb = OpenedStage.of([module], table, facts), files[saving.BINARY]
    if not recompile:
        _require_runnable(saved, vmfb, device)
    target = _target(saved, device, data)
    options = Options(data["optimize"], schedules=_placed(data))
    flags = data.get("flags", [*(target.tuning if options.optimize else ()), *target.user_flags])
    recompile = recompile or target.could_miscompile(flags)
    binary = b"" if recompile or not device.runs_vmfb else vmfb
    unit = MlirUnit(stage, stage)
    return Program(unit, Executable.load(unit.plan(target, options, binary), device))


def _target(saved: folder.Folder, device: Device, data: Mapping[str, Any]) -> Target:
    """Returns the target with the saved flags, if they are for this kind of device and valid."""
    is_same = saved.manifest["device"].partition(":")[0] == device.target.name
    return with_flags(device.target, data.get("user_flags") if is_same else ())


def _placed(data: Mapping[str, Any]) -> tuple[Placed, ...]:
    return tuple(map(Placed.decoded, data.get("schedules", ())))  # version 1 has none


def _updates(data: Mapping[str, Any]) -> Updates:
    structure = structures.decode(data["structure"])
    return Updates(structure, tuple(data["leaves"]), tuple(data["changed"]), dict(data["paths"]))


def _model_file(data: Mapping[str, Any]) -> ModelFile:
    tables = dict(data["nodes"]), dict(data["declarations"])
    return ModelFile(data["name"], tuple(data["lines"]), *tables, tuple(data["outputs"]))


class _Reader:
    def __init__(self, saved: folder.Folder, device: Device, recompile: bool) -> None:
        self._saved, self._device, self._recompile = saved, device, recompile
        self._files = saved.read_all()
        self._data = json.loads(self._files[folder.PROGRAM])
        self._target = _target(saved, device, self._data["plan"])
        self._sources = json.loads(self._files[folder.SOURCE_MAP])
        self._tensors = self._files[folder.WEIGHTS]
        own = self._data.get("kernels", ())  # version 1 has none
        stacks = [x.stack for x in source_map.decode(self._sources, "kernels")] if own else []
        self._ops = OpReader(
            self._data["values"],
            source_map.decode(self._sources, "handles"),
            [self._tensors[key] for key in self._data["generators"]],
            [kernels.decode(kernel, stacks) for kernel in own],
        )

    def program(self) -> Program:
        graph = self._graph(self._data["graph"])
        recording = self._recording(graph, self._data["call"])
        executable = Executable.load(self._plan(graph, self._data["plan"]), self._device)
        was_called = self._data["call"]["was_called"]
        return Program(Computation(recording), executable, was_called=was_called)

    def _graph(self, data: Mapping[str, Any]) -> Graph:
        graph = self._ops.graph(data, self._ops.runnable)
        return replace(
            graph,
            names=dict(zip(graph.inputs, data["names"], strict=True)),
            weights=frozenset(self._ops.values(data["weights"])),
            conditions=self._conditions(data["conditions"], "conditions"),
        )

    def _conditions(self, relations: Sequence[Any], group: str) -> tuple[Condition, ...]:
        sources = source_map.decode(self._sources, group)
        return tuple(map(Condition, constants.decode(relations), sources))

    def _recording(self, graph: Graph, data: Mapping[str, Any]) -> Recording:
        keys = self._data["state"]
        state = {
            value: stored.restored(self._tensors[key], value.type.dtype)
            for key, value in zip(keys, self._ops.values(keys.values()), strict=True)
        }
        passed: dict[str, dict[Value, Argument]] = {}
        for path, number, name, shape in data.get("module_arguments", ()):  # none in version 1
            (value,) = self._ops.values([number])
            type = TensorType(constants.decode(shape), value.type.dtype)
            passed.setdefault(path, {})[value] = Argument(name, type)
        (source,) = source_map.decode(self._sources, "call")
        return Recording(
            graph,
            state,
            signatures.decode(data["arguments"], graph, source),
            structures.decode(data["result"]),
            self._ops.argument(data["returned"]),
            dict(data["writes"]),
            constants.decode(data["example_sizes"]),
            data["single_use"],
            _updates(data["updates"]) if data.get("updates") else None,  # version 1 has none
            module_arguments=passed,
            size_names={(input, axis): name for input, axis, name in data.get("size_names", ())},
            trainable=dict(data.get("trainable", ())),
            orders={index: tuple(order) for index, order in data.get("orders", ())},
            file=_model_file(self._data["onnx"]) if "onnx" in self._data else None,
        )

    def _plan(self, graph: Graph, data: Mapping[str, Any]) -> Plan:
        segments = [self._segment(segment, data["optimize"]) for segment in data["segments"]]
        options = Options(data["optimize"], data["strict"], schedules=_placed(data))
        return Plan(
            self._target,
            replace(options, disabled=frozenset(data.get("disabled", ()))),
            graph,
            tuple(segments),
            {old: new for old, new in map(self._ops.values, data["became"])},
            {handle: Tier(tier) for handle, tier in data["tiers"]},
            dict(data["fallbacks"]),
            self._conditions(data["conditions"], "plan_conditions"),
            edits=tuple(PassEdit(name, frozenset(x)) for name, x in data.get("edits", ())),
        )

    def _segment(self, data: Mapping[str, Any], optimize: bool) -> Segment:
        if "host" in data:
            ops = tuple(self._ops.runnable(op, Tier.HOST) for op in data["host"])
            for op in ops:
                if isinstance(op.target, Unregistered):
                    op.target()
            return HostSegment(ops, data.get("at_load", False))
        donated = {old: new for old, new in map(self._ops.values, data.get("donated", ()))}
        graph = replace(self._ops.graph(data, self._ops.lowered), donated=donated)
        mlir = self._files[f"{data['compiled']}.mlir"].decode()
        portable = self._files.get(f"{data['compiled']}.portable.mlir")
        if portable and self._recompile and not self._takes_saved_kernels(data, mlir):
            mlir = portable.decode()
        if self._recompile:
            launches = [op for op in graph.all_ops if op.target]
            mlir = kernels.with_kernels_for(self._target, mlir, launches)
            binary = self._compiled(mlir, optimize, _placed(data))
        else:
            binary = self._binary(mlir, data)
        return CompiledSegment(
            graph, replace(binary, portable=portable.decode if portable else None)
        )

    def _takes_saved_kernels(self, data: Mapping[str, Any], mlir: str) -> bool:
        """A CPU's kernels compile for any CPU that has their dot-product instructions, and a GPU's
        only for one with the same features."""
        if not self._saved.manifest["device"].startswith("vulkan"):
            return bool(self._target.registers) and dot_dtypes_in(mlir) <= self._target.dot_dtypes
        vmfb = self._files[f"{data['compiled']}.vmfb"]
        return bool(self._target.gpu) and not hardware.incompatibility(vmfb, self._device)

    def _binary(self, mlir: str, data: Mapping[str, Any]) -> Binary:
        vmfb, target = self._files[f"{data['compiled']}.vmfb"], self._target
        _require_runnable(self._saved, vmfb, self._device)
        if target.could_miscompile(data["flags"]):
            return self._compiled(mlir, True, _placed(data))
        # The stages run the compiler with these flags, so a file must not choose them freely.
        flags = target.flags_for(optimize=not set(target.tuning).isdisjoint(data["flags"]))
        job = Job(MlirModule(mlir), target, flags, schedules=_placed(data))
        return Binary(Compilation(job), vmfb)

    def _compiled(self, mlir: str, optimize: bool, schedules: tuple[Placed, ...]) -> Binary:
        try:
            return stored.compile_again(mlir, self._target, optimize, schedules)
        except ScheduleError:
            raise
        except CompileError as error:
            raise CompileError(
                f"The MLIR in {self._saved.path} does not compile for {self._device.name}: "
                f"{error}. Compile the model itself for that device, which can move such an op "
                "to the host."
            ) from None
