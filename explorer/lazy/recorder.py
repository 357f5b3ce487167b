"""The recorder behind the lazy device: its live tensors, and the steps that compute them."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Sequence
from typing import Any

import torch

from explorer import forks
from explorer.graph import Kind, Source, TensorType, leaves, map_arguments
from explorer.lazy.encoding import structure_cache
from explorer.lazy.executor import Executor, StepFailed
from explorer.lazy.novelty import Novelty
from explorer.lazy.step import Step
from explorer.processes.interrupts import DeferredInterrupts
from explorer.recording import torch_private
from explorer.recording.geometry import Geometry
from explorer.recording.ops.dispatch import record_op
from explorer.recording.ops.pending import IrNode, Pending, evaluate, nodes_behind
from explorer.recording.ops.recorder import Arguments, Keywords, Recorder, without_placement
from explorer.recording.ops.storage import LiveStorages, Storage
from explorer.recording.ops.tensor import storage_of
from explorer.recording.provenance import Provenance
from explorer.recording.shapes import schemas
from explorer.recording.tracing.tracer import real_values
from explorer.runtime.buffers import Buffer
from explorer.settings import limit
from explorer.steps.log import Cut, Log
from explorer.steps.reporting import Metrics

_OVERFLOW = "overflow"
# Counting is slow, so work that hovers just under the limit is then counted at every tenth of it.
_MAX_EXACT_COUNTS = 64
_NO_BYTES = Geometry((0,), (1,), 0, torch.uint8)
_TO_COPY: Any = torch.ops.aten._to_copy.default
_NEEDS_NO_VALUES = re.compile(r"new_|\w+_like\.default")


class DeviceRecorder(Recorder):
    device = torch.device("lazy", 0)
    executor: Executor

    def __init__(self) -> None:
        super().__init__()
        forks.refuse_if_held(self, "lock", "the lazy device")
        self.metrics, self.log, self._novelty = Metrics(), Log(), Novelty()
        self.latest: Step | None = None
        self._provenance = Provenance()
        self._pending = LiveStorages()
        self._op_by_op = False
        self._waiting = 0  # a rough count of the ops that wait for a step, views aside
        self._counts = 0  # since the last step
        self._max_waiting = math.inf
        with torch_private.plain_eager():
            self._no_bytes = Buffer(torch.empty(0, dtype=torch.uint8, device="cpu"))

    def forget_graphs(self) -> None:
        """Makes the next step a first graph, which is compared with no earlier one."""
        self._novelty = Novelty()

    def reset(self) -> None:
        self.metrics, self.log, self._novelty, self.latest = Metrics(), Log(), Novelty(), None

    def configure(self, executor: Executor, op_by_op: bool) -> None:
        self.executor, self._op_by_op = executor, op_by_op
        executor.generalizes = op_by_op
        self._max_waiting = limit("EXPLORER_PENDING_OPS")

    def locate(self) -> Source:
        return self._provenance.locate()

    # Recording

    def dispatch(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        with self.recording():
            if self._leaves_device(op, args, kwargs):
                return self._run_on_read_values(op, args, kwargs)
            if op is _TO_COPY and not self.owns(args[0]):  # an upload is data at once
                with torch_private.plain_eager():
                    return self.adopt(op(args[0], **without_placement(kwargs)))
            results = record_op(self, op, args, kwargs)
        if self._waiting > self._max_waiting and not self._thread.depth:
            self._bound_waiting_work()
        return results

    def recorded(self, node: IrNode, tensors: Any) -> None:
        self._waiting += 1
        node.is_counted = True
        if node.kind is Kind.RANDOM:
            self.metrics.draws += 1
        if self._op_by_op:
            values = [self.value(x) for x in leaves(tensors) if x is not None]
            self._execute(values, self.effects, "op-by-op")

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copies a CPU tensor to the device, since later edits to it could not be noticed."""
        if tensor.is_meta:
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        value = Pending(TensorType.of(tensor), data=Buffer(real_values(tensor)))
        return self.wrap(value, Geometry.of(tensor))

    def no_bytes(self) -> torch.Tensor:
        """Returns an empty uint8 tensor, without recording an op."""
        return self.wrap(Pending(_NO_BYTES.type, data=self._no_bytes), _NO_BYTES)

    def changed(self, storage: Storage) -> None:
        value = storage.value
        if value.node:
            self._pending.add(storage)
        else:
            storage.history.clear()
            if value.label is None or not value.label.name:
                value.label = storage.label

    def set_name(self, tensor: torch.Tensor, name: str) -> bool:
        with self.recording():
            storage = storage_of(tensor)
            if storage.value.node or Geometry.of(tensor) != storage.root:
                return False
            storage.label.name, storage.label.is_chosen = name, True
            storage.value.label = storage.label
            return True

    def _leaves_device(self, op: Any, args: Arguments, kwargs: Keywords) -> bool:
        if torch_private.is_composite(op):  # as `to` is in inference mode; its parts will say
            return False
        if (device := kwargs.get("device")) is not None:
            return device is not self.device and torch.device(device).type != "lazy"
        if not (written := schemas.written_arguments(op)):
            return False
        if written == ("self",) and self.owns(args[0]):
            return False
        arguments = schemas.bind(op, args, kwargs)
        return any(
            torch.is_tensor(x) and not self.owns(x) for x in leaves([arguments[n] for n in written])
        )

    def _run_on_read_values(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        def read(leaf: Any) -> Any:
            if not self.owns(leaf):
                return leaf
            with torch_private.plain_eager():
                real = torch.empty_like(
                    torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype)
                )
            if schemas.is_factory(op) and _NEEDS_NO_VALUES.match(op.__name__):
                return real
            (values,) = self.compute([self.value(leaf)])
            with torch_private.plain_eager():
                return real.copy_(values)

        args, kwargs = map_arguments(read, args, kwargs)
        return op(*args, **kwargs)

    # Computing

    def step(self) -> None:
        with self.recording():
            self._execute(self._live_values(), self.effects, "mark_step")
            self._provenance.forget_modules()
            self._waiting = self._counts = 0

    def _live_values(self) -> list[Pending]:
        return [storage.value for storage in self._pending if storage.value.node]

    def _bound_waiting_work(self) -> None:
        """Runs the pending ops if they are over the limit. Dead ones are gone, so it recounts."""
        with self.recording():
            values = self._live_values()
            waiting = sum(node.is_counted for node in nodes_behind(values, self.effects))
            if waiting > self._max_waiting:
                self._execute(values, self.effects, _OVERFLOW)
                waiting = self._counts = 0
            self._waiting, self._counts = waiting, self._counts + 1
            if self._counts > _MAX_EXACT_COUNTS:
                self._waiting = min(waiting, int(self._max_waiting * 0.9))
            self._provenance.forget_modules()

    def compute(self, values: Sequence[Pending]) -> list[torch.Tensor]:
        """Runs only what the values need. Views of computed data are taken on the host."""
        with self.recording():
            self.metrics.reads += bool(values)
            self._execute([_behind_views(value) for value in values], [], "read")
            return evaluate(values, {}, {})

    def _execute(self, wanted: Sequence[Pending], effects: Sequence[IrNode], cut: str) -> None:
        """Runs the graph that computes `wanted` and `effects`. `cut` says what ended it here."""
        nodes = nodes_behind(wanted, effects)
        if not nodes:
            return
        if failed := next((node for node in nodes if node.error), None):
            assert failed.error is not None
            self._roll_back(failed, failed.error)
            raise failed.error.with_traceback(None)
        if any(node.kind is Kind.PYTHON and node.known is None for node in nodes):
            last = nodes[-1].order  # Python ops are called in order, so earlier ones come along
            nodes = nodes_behind(wanted, [node for node in self.effects if node.order <= last])
        # What is computed on the way and is still needed is kept, so no step computes it again.
        included = set(nodes)
        storages = [storage for storage in self._pending if storage.value.node in included]
        first = nodes[0].order  # nothing earlier can await these, however much work is pending

        def is_done(node: IrNode | None) -> bool:
            return node in included and not _is_view(node.target)  # a view costs nothing

        later = nodes_behind(self._live_values(), (), lambda x: x.order > first and not is_done(x))
        awaited = (x for node in later for x in node.operands if is_done(x.node))
        kept = [*(s.value for s in storages), *(v for v in wanted if v.node), *awaited]
        outputs = list(dict.fromkeys(kept))
        is_kept = cut != _OVERFLOW  # such a graph is too large to keep or to show
        structures = self.executor.structures if is_kept else structure_cache(bool)
        step = Step(nodes, outputs, storages, structures)
        step.announce(self.executor.device)
        known = {handle: node.known for handle, node in enumerate(nodes) if node.known is not None}
        ways = {_OVERFLOW: self.executor.execute_in_eager, "read": self.executor.read}
        execute = ways.get(cut, self.executor.execute)
        compiles, started = self.metrics.compiles, time.perf_counter()
        try:
            run, buffers = execute(step.encoded, step.inputs, known)
        except StepFailed as failure:
            for handle, results in failure.host_results.items():
                nodes[handle].known = results
            if failure.handle is not None and isinstance(failure.error, Exception):
                self._roll_back(nodes[failure.handle], failure.error)
            raise failure.error from failure.error.__cause__
        with DeferredInterrupts() as interrupts:
            interrupts.defer()
            for handle, results in run.host_results.items():
                nodes[handle].known = results  # a Python op is not called again for a later graph
            for output, buffer in zip(outputs, buffers, strict=True):
                output.settle(buffer)
            for storage in storages:
                self._pending.remove(storage)
                self.changed(storage)
            self.effects = [node for node in self.effects if node not in included]
            self.epoch += 1
        if cut == "read":
            self._provenance.restart_calls()
        if not is_kept:
            return
        shown = step.finish(run.executable, run.sizes, in_mark_step=cut == "mark_step")
        self.latest = step
        compiled, seconds = self.metrics.compiles > compiles, time.perf_counter() - started
        source = nodes[-1].source if cut == "op-by-op" else self.locate()
        changes = self._novelty.of(step.encoded, run.plan, source)
        self.log.add(shown, run.plan, compiled, changes, Cut(cut, source), seconds)

    def _roll_back(self, failed: IrNode, error: Exception) -> None:
        """Rolls back the writes that depend on an op that raised, as eager would never have made
        them. Other work stays pending, and reading the op's results raises again."""
        tainted = {failed}
        versions = [
            value for storage in self._pending for value in (*storage.history, storage.value)
        ]
        for node in nodes_behind(versions, [*self.effects, *tainted]):
            if node is failed or any(operand.node in tainted for operand in node.operands):
                tainted.add(node)
                node.error = error
        self.effects = [node for node in self.effects if node not in tainted]
        for storage in self._pending:
            while storage.value.node in tainted and storage.history:
                storage.value = storage.history.pop()
            if storage.value.node in tainted:
                self._pending.remove(storage)
        self.epoch += 1


def _behind_views(value: Pending) -> Pending:
    """Returns the computed data that the value is a view of, or else the value itself."""
    base = value
    while base.node and _is_view(base.node.target):
        base = base.node.args[0]
    return value if base.node else base


def _is_view(target: Any) -> bool:
    return (
        isinstance(target, torch_private.OpOverload) and schemas.role(target) is schemas.Role.VIEW
    )
