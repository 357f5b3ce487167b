"""Measures a profile."""

from __future__ import annotations

import collections
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from explorer.analysis.kernels import cost
from explorer.analysis.kernels.dispatches import Dispatches
from explorer.analysis.numerics.reference import ModelCopy
from explorer.analysis.performance.kernel_times import KernelTimes, measure_kernels
from explorer.analysis.performance.profile import Profile, seconds_for
from explorer.analysis.performance.rows import Row, Times
from explorer.analysis.performance.timeline import TimedRow
from explorer.analysis.trials import Trial
from explorer.errors import ExplorerError
from explorer.execution.plan import HostSegment, Plan
from explorer.execution.run import Executable, Run
from explorer.graph import Graph, Op
from explorer.graph.sizes import Resizer
from explorer.lowering.expansion import Check
from explorer.lowering.launches import KernelStatus
from explorer.recording import torch_private
from explorer.runtime import loading
from explorer.runtime.buffers import Buffer
from explorer.runtime.children.module import ChildModule
from explorer.runtime.devices import Device

_BUDGET_SECONDS = 0.4  # for the repeats of one measurement
_MOST_REPEATS = 50
_SLOW_SECONDS = 2


def measure(
    call: Trial, dispatches: Dispatches, arguments: int, model: Callable[[], ModelCopy] | None
) -> Profile:
    """The first `arguments` inputs are the call's, and the rest are state. `model` makes a copy of
    the user's model, for Inductor."""
    executable = call.executable
    device, segments = executable.device, executable.plan.compiled
    is_here = device.runs_vmfb and not executable.is_isolated
    with call.same_rng(), torch_private.plain_eager():
        inputs = _inputs_of(call)
        taken = {value for segment in segments for value in segment.graph.inputs}
        sent = [
            seconds_for(functools.partial(data.on, device)) if is_here and value in taken else 0
            for value, data in zip(executable.plan.inputs, inputs, strict=False)
        ]
        started = time.perf_counter()
        timer = _Timer(call, inputs, is_fresh=not executable.is_isolated)
        outputs = timer.run()
        first_call = time.perf_counter() - started
        passed = [data for data, seconds in zip(inputs[:arguments], sent, strict=False) if seconds]
        transfer = _median(
            functools.partial(_transfer, passed, outputs, device), _BUDGET_SECONDS / 40
        )
        warm = timer.warm(_BUDGET_SECONDS)
        if not (is_here or call.function):  # its tensors go to another process
            transfer = max(_median(timer.run) - warm, 0)
        by_op: dict[int, list[float]] = collections.defaultdict(list)
        eager = None  # opened MLIR has no eager form
        if not call.function:
            replay = call.eager_replay(lambda op, seconds: by_op[op.handle].append(seconds))
            replay()
            eager = _median(replay)
        launched, calls = dispatches.at(timer.sizes).by_segment(), _calls_to_time(warm)
        kernels = {
            segment: measure_kernels(spy.module, name, _on_host(given), own, calls)
            for (segment, spy), own in zip(timer.spies.items(), launched, strict=True)
            for name, given in filter(None, [spy.last_call])
        }
    recorded, resizer = call.graph.all_ops, Resizer.to(timer.sizes)
    on_host = {
        op: _host_row(op, resizer.op(recorded[op.handle]), x) for op, x in timer.on_host.items()
    }
    rows = [*(row for times in kernels.values() for row in times.rows), *on_host.values()]
    overheads = collections.defaultdict[str, float](float)
    for name, seconds in (x for times in kernels.values() for x in times.overheads.items()):
        overheads[name] += seconds
    return Profile(
        device,
        Times(rows if eager is None else _beside_eager(rows, by_op, call.graph), "dispatch"),
        warm,
        eager,
        None if executable.is_isolated else first_call,
        sum(segment.binary.seconds for segment in segments),
        transfer,
        sum(sent[arguments:]),
        measured_overheads={**overheads, **({"python": timer.in_python} if is_here else {})},
        spans=list(_timeline(executable.plan, kernels, on_host)),
        time_inductor=model and functools.partial(_time_inductor, model),
    )


def _transfer(arguments: Sequence[Buffer], results: Sequence[Buffer], device: Device) -> None:
    for data in arguments:
        Buffer(data.to_host()).on(device)
    for data in results:
        data.copy()


def _timeline(
    plan: Plan, kernels: Mapping[Any, KernelTimes], on_host: Mapping[Op, Row]
) -> Iterator[TimedRow]:
    """Lays the segments, which were timed apart, end to end."""
    now = 0.0
    for segment in plan.each_call:
        if isinstance(segment, HostSegment):
            for row in filter(None, map(on_host.get, segment.ops)):
                yield TimedRow(row, now, row.seconds)
                now += row.seconds
        elif times := kernels.get(segment):
            now += times.overheads.get("runtime", 0.0)
            yield from (span._replace(start=now + span.start) for span in times.spans)
            now += max((span.end for span in times.spans), default=0.0)


def _time_inductor(model: Callable[[], ModelCopy]) -> float:
    copy = model()
    # Isolated, so that it neither uses up nor is stopped by the model's limit of recompiles.
    options: dict[str, Any] = {"backend": "inductor", "dynamic": False, "isolate_recompiles": True}
    compiled = torch.compile(copy.model, **options)

    def timed() -> float:
        with copy.restoring() as (positional, keywords):
            return seconds_for(lambda: compiled(*positional, **keywords))

    try:
        timed()
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ExplorerError(
            f"Inductor cannot compile the model: {reason}\nIt needs a C++ compiler on the PATH."
        ) from error
    timed()
    return _median_of(timed, _BUDGET_SECONDS)


def _beside_eager(
    rows: Sequence[Row], by_op: Mapping[int, Sequence[float]], graph: Graph
) -> Iterator[Row]:
    """Gives each row eager's time for its ops. An op in several rows is split as our time is.
    Eager runs a loop or a branch as one op, so the rows inside one get no time."""
    whole = {op.handle for op in graph.ops if not op.regions}
    untimed = {op.handle for op in graph.all_ops} - whole
    ours: dict[int, float] = collections.defaultdict(float)
    for row in rows:
        for handle in row.handles:
            ours[handle] += row.seconds
    for row in rows:
        own = (handle for handle in row.handles if handle in by_op and row.seconds)
        shares = (statistics.median(by_op[x][1:]) * row.seconds / ours[x] for x in own)
        yield replace(row, eager=sum(shares) if untimed.isdisjoint(row.handles) else None)


def warm_seconds(call: Trial) -> float:
    with call.same_rng(), torch_private.plain_eager():
        timer = _Timer(call, _inputs_of(call), is_fresh=False)
        timer.run()
        return timer.warm(_BUDGET_SECONDS / 4)


def _inputs_of(call: Trial) -> list[Buffer]:
    if call.function:
        return list(call.inputs)
    plan = call.executable.plan
    pairs = zip(plan.inputs, call.inputs, strict=False)
    return [Buffer(data.copy() if x in plan.donated else data.to_host()) for x, data in pairs]


class _Timer:
    """Repeats a call, and notes what each segment is given and what each host op takes."""

    def __init__(self, call: Trial, inputs: Sequence[Buffer], is_fresh: bool) -> None:
        self._call, self._inputs, own = call, inputs, call.executable
        self.spies = {
            x: _Spy(loading.load(x.binary, own.device, fresh=True) if is_fresh else own.modules[x])
            for x in own.plan.compiled
        }
        self._watched = replace(own, modules=self.spies)
        self.on_host: dict[Op, list[float]] = collections.defaultdict(list)
        self.sizes: dict[Any, int] = {}  # with those that the data decides
        self._in_python: list[float] = []

    def run(self) -> list[Buffer]:
        started = time.perf_counter()
        timed = _TimedRun(self._watched, self._inputs, self._call, self.on_host)
        outputs = timed.execute()
        whole = time.perf_counter() - started
        in_modules = sum(spy.last_seconds for spy in self.spies.values())
        self._in_python.append(whole - in_modules - sum(x[-1] for x in self.on_host.values()))
        self.sizes.update(timed.sizes)
        return outputs

    @property
    def in_python(self) -> float:
        """The seconds of a call that are in neither a module nor a host op."""
        return statistics.median(self._in_python)

    def warm(self, budget: float) -> float:
        """Code that runs in a child process is timed there."""
        called = [(x.module, *x.last_call) for x in self.spies.values() if x.last_call]
        if not any(isinstance(module, ChildModule) for module, _, _ in called):
            return _median(self.run, budget)
        in_children = (module.seconds(name, _on_host(given)) for module, name, given in called)
        return sum(in_children) + sum(map(statistics.median, self.on_host.values()))


def _on_host(inputs: Sequence[Any]) -> list[Any]:
    return [x.to_host() if isinstance(x, Buffer) else x for x in inputs]


def _calls_to_time(warm: float) -> int:
    fewest = 3 if warm < _SLOW_SECONDS else 1  # a median of three sheds one interruption
    return 1 + min(max(int(_BUDGET_SECONDS / warm), fewest), _MOST_REPEATS)


class _Spy:
    """A segment's module, that keeps the arguments and the duration of its last call."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.last_call: tuple[str, Sequence[Buffer]] | None = None
        self.last_seconds = 0.0

    def call(self, name: str, inputs: Any, dtypes: Any = ()) -> list[Any]:
        self.last_call, started = (name, inputs), time.perf_counter()
        results = self.module.call(name, inputs, dtypes)
        self.last_seconds = time.perf_counter() - started
        return results


class _TimedRun(Run):
    def __init__(
        self, code: Executable, inputs: Any, call: Trial, seconds: dict[Op, list[float]]
    ) -> None:
        super().__init__(
            code, inputs, call.sizes, lambda: call.graph, donated=inputs, function=call.function
        )
        self._seconds = seconds

    def _run_on_host(self, op: Op) -> None:
        self._seconds[op].append(seconds_for(functools.partial(super()._run_on_host, op)))


def _host_row(op: Op, recorded: Op, times: Sequence[float]) -> Row:
    """A check only reads a flag: the device did the work of the op that it belongs to."""
    seconds = statistics.median(times)
    if isinstance(op.target, Check | KernelStatus):
        return Row(f"check: {recorded.name}", seconds, (recorded,), 0, 0)
    work = cost.flops(recorded), cost.bytes_moved(recorded)
    return Row(f"host: {recorded.name}", seconds, (recorded,), *work)


def _median(work: Callable[[], object], budget: float = _BUDGET_SECONDS) -> float:
    return _median_of(functools.partial(seconds_for, work), budget)


def _median_of(timed: Callable[[], float], budget: float) -> float:
    times = [timed()]
    while sum(times) < budget * (1 if len(times) > 2 else 5) and len(times) < _MOST_REPEATS:
        times.append(timed())
    return statistics.median(times)
