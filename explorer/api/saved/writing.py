"""Saves a Program."""

from __future__ import annotations

import collections
import functools
import json
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from explorer.api.opened import saving
from explorer.api.opened.unit import MlirUnit
from explorer.api.recorded import Recorded
from explorer.api.saved import constants, folder, signatures, source_map, standalone, structures
from explorer.api.saved.constants import Unsavable
from explorer.api.saved.ops import OpWriter
from explorer.api.saved.paths import FileNames, described_schedules, each_string, without_folders
from explorer.api.unit import Unit
from explorer.compiler.process import iree_version
from explorer.errors import ExplorerError
from explorer.execution.plan import CompiledSegment, Plan
from explorer.execution.planner import symbols_for
from explorer.execution.run import Executable
from explorer.graph import Graph, Op, Sizes, Source
from explorer.graph.names import unique
from explorer.lowering.expansion import expand
from explorer.recording import torch_private
from explorer.recording.tracing.trace import Recording
from explorer.runtime.buffers import Buffer

_OWN_NAMESPACES = ("aten.", "prims.", "higher_order.", "explorer.", "onnx.")


def save(
    path: str | os.PathLike[str],
    unit: Unit,
    executable: Executable,
    state: Sequence[Buffer],
    was_called: bool,
) -> None:
    target, device = folder.as_path(path), executable.device
    unit.recording.require_runnable("saved")
    if unit.recording.is_meta:
        raise ExplorerError(
            "The program cannot be saved: its weights are on the meta device, and have no values. "
            "Trace a model that has real weights."
        )
    facts = {
        "device": device.name,
        "hardware": device.description,
        "made_with": {"torch": torch.__version__, "iree": iree_version()},
    }
    if isinstance(unit, MlirUnit):
        facts["kind"], files = saving.KIND, saving.contents(unit, executable.plan)
    else:
        assert isinstance(unit, Recorded)
        with torch_private.plain_eager():
            files = _Contents(unit, executable, state, was_called).files
    folder.write(target, facts, files)
    _warn_of_libraries(executable.plan)


class _Contents:
    def __init__(
        self, computation: Recorded, code: Executable, state: Sequence[Buffer], was_called: bool
    ) -> None:
        recording, plan, graph = computation.recording, code.plan, computation.graph
        self.files: dict[str, Any] = {}
        self._ops = OpWriter(functools.partial(_reference_of, plan=plan, sizes=recording.examples))
        self._tensors: dict[str, torch.Tensor] = {}
        self._addresses: set[int] = set()
        described: dict[str, Any] = {
            "graph": self._graph(graph),
            "call": self._call(recording) | {"was_called": was_called},
            "plan": self._plan(plan),
        }
        weights = zip(recording.state, state, strict=True)
        keys = {value: self._keep(graph.names[value], x.to_host()) for value, x in weights}
        described |= {
            "state": {key: self._ops.numbers([value])[0] for value, key in keys.items()},
            "generators": [self._keep("generator", g.get_state()) for g in self._ops.generators],
            "values": self._ops.types(),
            "kernels": self._ops.encoded_kernels(),
        }
        if file := recording.file:
            described["onnx"] = {
                "name": file.name,
                "lines": file.lines,
                "nodes": list(file.nodes.items()),
                "declarations": list(file.declarations.items()),
                "outputs": file.outputs,
            }
        sources = source_map.encode(
            FileNames({file.name: file.name} if file else {}),
            file.name if file else "",
            handles=[op.source for op in graph.all_ops],
            conditions=[condition.source for condition in graph.conditions],
            plan_conditions=[condition.source for condition in plan.conditions],
            call=[recording.signature.source],
            kernels=[Source(stack) for stack in self._ops.stacks],
        )
        self.files |= {
            folder.PROGRAM: json.dumps(described).encode(),
            folder.SOURCE_MAP: json.dumps(sources).encode(),
            folder.WEIGHTS: self._tensors,
            "graph.mlir": computation.to_string().encode(errors="replace"),
            **standalone.files(computation, code, keys),
        }

    def _keep(self, name: str, tensor: torch.Tensor) -> str:
        plain = name.encode(errors="replace").decode()
        key = unique(plain, collections.ChainMap(self._tensors, {"__metadata__": tensor}))
        # Safetensors refuses two tensors over the same memory.
        self._tensors[key] = tensor.clone() if tensor.data_ptr() in self._addresses else tensor
        self._addresses.add(tensor.data_ptr())
        return key

    def _graph(self, graph: Graph) -> dict[str, Any]:
        return {
            **self._ops.graph(graph, self._ops.runnable),
            "names": [graph.names[value] for value in graph.inputs],
            "weights": sorted(self._ops.numbers(graph.weights)),
            "conditions": [constants.encode(condition.holds) for condition in graph.conditions],
        }

    def _call(self, recording: Recording) -> dict[str, Any]:
        try:
            result = structures.encode(recording.result)
            updates = recording.updates and {
                "structure": structures.encode(recording.updates.structure),
                "leaves": recording.updates.leaves,
                "changed": recording.updates.changed,
                "paths": list(recording.updates.paths.items()),
            }
        except Unsavable as kind:
            raise ExplorerError(
                f"The program cannot be saved: its result holds {kind}. Trace a function that "
                "returns only the parts that you need, such as lambda x: model(x).logits."
            ) from None
        return {
            "arguments": signatures.encode(recording.signature),
            "result": result,
            "returned": self._ops.argument(recording.returned),
            "orders": list(recording.orders.items()),
            "writes": list(recording.writes.items()),
            "example_sizes": constants.encode(dict(recording.examples)),
            "single_use": without_folders(recording.single_use),
            "updates": updates,
            "module_arguments": [
                [path, *self._ops.numbers([value]), name, constants.encode(type.shape)]
                for path, passed in recording.module_arguments.items()
                for value, (name, type) in passed.items()
            ],
            "size_names": [[*place, name] for place, name in recording.size_names.items()],
            "trainable": list(recording.trainable.items()),
        }

    def _plan(self, plan: Plan) -> dict[str, Any]:
        return {
            "optimize": plan.options.optimize,
            "strict": plan.options.strict,
            "user_flags": plan.target.user_flags,
            "schedules": described_schedules(plan.options.schedules),
            "segments": [
                self._compiled(segment, f"segment{plan.compiled.index(segment)}")
                if isinstance(segment, CompiledSegment)
                else {"host": [self._ops.runnable(op) for op in segment.ops]}
                | {"at_load": segment.at_load}
                for segment in plan.segments
            ],
            "disabled": sorted(plan.options.disabled),
            "edits": [[x.name, sorted(x.handles)] for x in plan.edits],
            "became": [self._ops.numbers(pair) for pair in plan.values.items()],
            "tiers": list(plan.tiers.items()),
            "fallbacks": each_string(without_folders, list(plan.fallbacks.items())),
            "conditions": [constants.encode(condition.holds) for condition in plan.conditions],
        }

    def _compiled(self, segment: CompiledSegment, name: str) -> dict[str, Any]:
        graph, binary = segment.graph, segment.binary
        self.files |= {f"{name}.vmfb": binary.code, f"{name}.mlir": binary.mlir.encode()}
        if binary.portable:
            self.files[f"{name}.portable.mlir"] = binary.portable().encode()
        return {
            "compiled": name,
            "flags": binary.flags,
            "schedules": described_schedules(binary.compilation.job.schedules),
            **self._ops.graph(graph, self._ops.lowered),
            "donated": [self._ops.numbers(pair) for pair in graph.donated.items()],
        }


def _reference_of(call: Op, plan: Plan, sizes: Sizes) -> Graph | None:
    """Records a kernel's reference, with which a loaded program is verified."""
    try:
        return expand(
            call, call.target, plan.target, symbols_for(plan.graph, sizes) if sizes else None
        )
    except Exception:  # it is the user's code, and only had to run on shapes
        return None


def _warn_of_libraries(plan: Plan) -> None:
    if names := sorted(
        {op.name for op in plan.host_ops if not op.name.startswith(_OWN_NAMESPACES)}
    ):
        warnings.warn(
            f"The saved program runs {', '.join(names)} in PyTorch, so a process must import the "
            "library that defines it before it loads the program.",
            stacklevel=4,
        )
