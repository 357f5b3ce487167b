"""Measures a profile."""

from __future__ import annotations

import collections
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from explorer.analysis.kernels import cost
from explorer.analysis.kernels.dispatches import Dispatch, Dispatches
from explorer.analysis.performance.profile import Profile, Row, Times, seconds_for
from explorer.analysis.trials import Trial
from explorer.execution.plan import CompiledSegment
from explorer.execution.run import Executable, Run
from explorer.graph import Op
from explorer.graph.sizes import Resizer
from explorer.lowering.expansion import Check
from explorer.recording import torch_private
from explorer.runtime import isolated, loading
from explorer.runtime.buffers import Buffer
from explorer.runtime.child_module import ChildModule

_BUDGET_SECONDS = 0.4  # for the repeats of one measurement
_MOST_REPEATS = 50
_SLOW_SECONDS = 2


def measure(call: Trial, dispatches: Dispatches, arguments: int) -> Profile:
    """So many inputs are `arguments`."""
    executable = call.executable
    device, segments, is_isolated = (
        executable.device,
        executable.plan.compiled,
        executable.is_isolated,
    )
    with call.same_rng(), torch_private.plain_eager():
        inputs = [
            Buffer(data.copy() if value in executable.plan.donated else data.to_host())
            for value, data in zip(executable.plan.inputs, call.inputs, strict=False)
        ]
        taken = {value for segment in segments for value in segment.graph.inputs}
        sent = [
            seconds_for(functools.partial(data.on, device)) if device.hal and value in taken else 0
            for value, data in zip(executable.plan.inputs, inputs, strict=False)
        ]
        started = time.perf_counter()
        spies = {segment: _Spy(segment, executable) for segment in segments}
        watched = replace(executable, modules=spies)
        on_host: dict[Op, list[float]] = collections.defaultdict(list)

        sizes: dict[Any, int] = {}  # with those that the data decides

        def run() -> list[Buffer]:
            outputs = (timed := _TimedRun(watched, inputs, call, on_host)).execute()
            sizes.update(timed.sizes)
            return outputs

        outputs = run()
        first_call = time.perf_counter() - started
        fetched = sum(seconds_for(output.copy) for output in outputs)
        warm = first_call if is_isolated else _median(run)
        replay = call.eager_replay()
        replay()
        eager = _median(replay)
        calls = _calls_to_time(warm)
        rows = [
            row
            for spy, launched in zip(spies.values(), dispatches.by_segment(sizes), strict=True)
            if spy.last_call
            for row in _kernel_rows(spy, *spy.last_call, launched, calls)
        ]
    recorded, resizer = call.graph.all_ops, Resizer.to(sizes)
    rows += [_host_row(op, resizer.op(recorded[op.handle]), x) for op, x in on_host.items()]
    return Profile(
        device,
        Times(rows, "dispatch"),
        sum(row.seconds for row in rows) if is_isolated and device.hal else warm,
        eager,
        None if is_isolated else first_call,
        sum(segment.binary.seconds for segment in segments),
        sum(sent[:arguments]) + fetched,
        sum(sent[arguments:]),
    )


def measure_module(
    module: ChildModule, name: str, arguments: Sequence[Any], dispatches: Dispatches, compile: float
) -> Profile:
    """Of opened MLIR, which has no eager form. Its compile took so many seconds."""
    warm = module.seconds(name, arguments)
    rows = _kernel_rows(module, name, arguments, list(dispatches), _calls_to_time(warm))
    return Profile(module.device, Times(rows, "dispatch"), warm, None, None, compile, None, 0)


def _calls_to_time(warm: float) -> int:
    fewest = 3 if warm < _SLOW_SECONDS else 1  # a median of three sheds one interruption
    return 1 + min(max(int(_BUDGET_SECONDS / warm), fewest), _MOST_REPEATS)


class _Spy:
    """A segment's module, loaded afresh, that keeps the arguments of its last call."""

    def __init__(self, segment: CompiledSegment, executable: Executable) -> None:
        self.vmfb, self.device = segment.binary.vmfb, executable.device
        self._module = executable.modules[segment]
        if not executable.is_isolated:
            self._module = loading.load(segment.binary, self.device, fresh=True)
        self.last_call: tuple[str, Sequence[Buffer]] | None = None

    def call(self, name: str, inputs: Any, dtypes: Any = ()) -> list[Any]:
        self.last_call = name, inputs
        return self._module.call(name, inputs, dtypes)


class _TimedRun(Run):
    def __init__(
        self, code: Executable, inputs: Any, call: Trial, seconds: dict[Op, list[float]]
    ) -> None:
        super().__init__(code, inputs, call.sizes, call.graph, given_up=inputs)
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
    module: _Spy | ChildModule,
    name: str,
    inputs: Sequence[Any],
    dispatches: Sequence[Dispatch],
    calls: int,
) -> Iterator[Row]:
    """From the device's own timestamps. The first of the calls only warms it up."""
    if not dispatches or not module.device.hal:
        return
    durations: dict[str, list[float]] = collections.defaultdict(list)
    given = [x.to_host() if isinstance(x, Buffer) else x for x in inputs]
    for kernel, seconds in isolated.kernel_events(module.vmfb, module.device, name, given, calls):
        durations[kernel].append(seconds)
    for dispatch in dispatches:
        sharing = [other for other in dispatches if other.kernel == dispatch.kernel]
        events = durations[dispatch.kernel.rpartition("/")[2]]
        if len(events) == calls * len(sharing):
            seconds = statistics.median(events[sharing.index(dispatch) :: len(sharing)][1:])
        else:  # it is launched in a loop or under a condition
            seconds = sum(events[len(events) // calls :]) / (calls - 1) / len(sharing)
        yield Row(dispatch.name, seconds, dispatch.ops, dispatch.flops, dispatch.bytes, dispatch)


def _median(work: Callable[[], object]) -> float:
    times = [seconds_for(work)]
    while (
        sum(times) < _BUDGET_SECONDS * (1 if len(times) > 2 else 5) and len(times) < _MOST_REPEATS
    ):
        times.append(seconds_for(work))
    return statistics.median(times)
