"""Measures a profile."""

from __future__ import annotations

import collections
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from explorer.analysis.kernels import cost
from explorer.analysis.kernels.dispatches import Dispatch, Dispatches
from explorer.analysis.performance.profile import Profile, Row, Times, seconds_for
from explorer.analysis.trials import Trial
from explorer.execution.run import Executable, Run
from explorer.graph import Op
from explorer.graph.sizes import Resizer
from explorer.lowering.expansion import Check
from explorer.recording import torch_private
from explorer.runtime import loading
from explorer.runtime.buffers import Buffer
from explorer.runtime.children.jit import JitModule
from explorer.runtime.children.kernel_events import kernel_events
from explorer.runtime.children.module import ChildModule

_BUDGET_SECONDS = 0.4  # for the repeats of one measurement
_MOST_REPEATS = 50
_SLOW_SECONDS = 2


def measure(call: Trial, dispatches: Dispatches, arguments: int) -> Profile:
    """So many inputs are `arguments`."""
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
        transfer = sum(sent[:arguments]) + sum(seconds_for(output.copy) for output in outputs)
        warm = timer.warm(_BUDGET_SECONDS)
        if not (is_here or call.function):  # its tensors go to another process
            transfer = max(_median(timer.run) - warm, 0)
        by_op: dict[int, list[float]] = collections.defaultdict(list)
        eager = None  # opened MLIR has no eager form
        if not call.function:
            replay = call.eager_replay(lambda op, seconds: by_op[op.handle].append(seconds))
            replay()
            eager = _median(replay)
        launched = dispatches.at(timer.sizes).by_segment()
        rows = [
            row
            for spy, own in zip(timer.spies.values(), launched, strict=True)
            if spy.last_call
            for row in _kernel_rows(spy.module, *spy.last_call, own, _calls_to_time(warm))
        ]
    recorded, resizer = call.graph.all_ops, Resizer.to(timer.sizes)
    rows += [_host_row(op, resizer.op(recorded[op.handle]), x) for op, x in timer.on_host.items()]
    return Profile(
        device,
        Times(rows if eager is None else _beside_eager(rows, by_op), "dispatch"),
        warm,
        eager,
        None if executable.is_isolated else first_call,
        sum(segment.binary.seconds for segment in segments),
        transfer,
        sum(sent[arguments:]),
    )


def _beside_eager(rows: Sequence[Row], by_op: Mapping[int, Sequence[float]]) -> Iterator[Row]:
    """An op that is in several rows is shared out as our own time is."""
    ours: dict[int, float] = collections.defaultdict(float)
    for row in rows:
        for handle in row.handles:
            ours[handle] += row.seconds
    for row in rows:
        own = (handle for handle in row.handles if handle in by_op and row.seconds)
        shares = (statistics.median(by_op[x][1:]) * row.seconds / ours[x] for x in own)
        yield replace(row, eager=sum(shares))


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

    def run(self) -> list[Buffer]:
        timed = _TimedRun(self._watched, self._inputs, self._call, self.on_host)
        outputs = timed.execute()
        self.sizes.update(timed.sizes)
        return outputs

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
    """A segment's module, that keeps the arguments of its last call."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.last_call: tuple[str, Sequence[Buffer]] | None = None

    def call(self, name: str, inputs: Any, dtypes: Any = ()) -> list[Any]:
        self.last_call = name, inputs
        return self.module.call(name, inputs, dtypes)


class _TimedRun(Run):
    def __init__(
        self, code: Executable, inputs: Any, call: Trial, seconds: dict[Op, list[float]]
    ) -> None:
        super().__init__(
            code, inputs, call.sizes, call.graph, donated=inputs, function=call.function
        )
        self._seconds = seconds

    def _run_on_host(self, op: Op) -> None:
        self._seconds[op].append(seconds_for(functools.partial(super()._run_on_host, op)))


def _host_row(op: Op, recorded: Op, times: Sequence[float]) -> Row:
    """A check only reads a flag: the device did the work of the op that it belongs to."""
    seconds = statistics.median(times)
    if isinstance(op.target, Check):
        return Row(f"check: {recorded.name}", seconds, (recorded,), 0, 0)
    work = cost.flops(recorded), cost.bytes_moved(recorded)
    return Row(f"host: {recorded.name}", seconds, (recorded,), *work)


def _kernel_rows(
    module: Any,
    name: str,
    inputs: Sequence[Any],
    dispatches: Sequence[Dispatch],
    calls: int,
) -> Iterator[Row]:
    """From the device's own timestamps. The first of the calls only warms it up."""
    if not dispatches:
        return
    given = _on_host(inputs)
    if isinstance(module, JitModule):
        for number, seconds in sorted(module.nest_seconds(name, given).items()):
            nest = dispatches[number]
            yield Row(nest.name, seconds, nest.ops, nest.flops, nest.bytes, nest)
        return
    durations: dict[str, list[float]] = collections.defaultdict(list)
    for kernel, seconds in kernel_events(module.binary.code, module.device, name, given, calls):
        durations[kernel].append(seconds)
    for dispatch in dispatches:
        sharing = [other for other in dispatches if other.kernel == dispatch.kernel]
        events = durations[dispatch.kernel.rpartition("/")[2]]
        if len(events) == calls * len(sharing):
            seconds = statistics.median(events[sharing.index(dispatch) :: len(sharing)][1:])
        else:  # it is launched in a loop or under a condition
            seconds = sum(events[len(events) // calls :]) / (calls - 1) / len(sharing)
        yield Row(dispatch.name, seconds, dispatch.ops, dispatch.flops, dispatch.bytes, dispatch)


def _median(work: Callable[[], object], budget: float = _BUDGET_SECONDS) -> float:
    times = [seconds_for(work)]
    while sum(times) < budget * (1 if len(times) > 2 else 5) and len(times) < _MOST_REPEATS:
        times.append(seconds_for(work))
    return statistics.median(times)
