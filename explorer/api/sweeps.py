"""Tries a schedule or a kernel with many parameters. Only a verified result is timed."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from explorer import processes
from explorer.analysis.performance import charts
from explorer.analysis.tables import Table, Tabular, amount, plural
from explorer.errors import (
    Cancelled,
    DeviceError,
    ExplorerError,
    InvalidValueError,
    KernelError,
    OutOfRangeError,
    ScheduleError,
)

_MAX_VARIANTS = 10_000
VERIFIED = "verified"


@dataclass(frozen=True)
class Variant:
    parameters: Mapping[str, Any]
    schedule: Any  # or the kernel with these parameters
    verdict: str  # or why it has no time
    seconds: float | None = None

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.parameters.items())


def verdict_and_time(program: Any, args: Sequence[Any], kwargs: Any) -> tuple[str, float | None]:
    if found := program.verify(*args, **kwargs):
        return VERIFIED, program.time(*args, **kwargs)
    return f"differs by {found.error:.3g}{f', after {found.step}' * bool(found.step)}", None


class Sweep(Tabular, Sequence[Variant]):
    """A schedule's variants, tried in the background. Reading waits, and an interrupt cancels."""

    def __init__(
        self,
        schedule_for: Callable[..., Any],
        grid: Mapping[str, Iterable[Any]],
        judge: Callable[[Any], tuple[str, float | None]],
    ) -> None:
        self.points, self._schedule_for, self._judge = _points(grid), schedule_for, judge
        self.so_far: list[Variant] = []
        self.on_progress: Callable[[], None] = lambda: None
        self.is_finished, self._cancel = False, threading.Event()

    def start(self) -> None:
        self._work = processes.in_thread(self._run, "explorer sweep", daemon=True)

    def cancel(self) -> None:
        """Stops the sweep, and keeps the variants that are done."""
        self._cancel.set()

    def wait(self) -> list[Variant]:
        try:
            processes.wait(self._work)
        except KeyboardInterrupt:
            self.cancel()
            raise
        return self.so_far

    @property
    def best(self) -> Any:
        """The fastest schedule or kernel whose result is right."""
        return min(self._timed(), key=lambda variant: variant.seconds or 0).schedule

    def plot(self) -> charts.Plot:
        return self._plot(self._timed())

    def table(self) -> Table:
        self.wait()
        return self.table_so_far()

    def table_so_far(self) -> Table:
        done = sorted(self.so_far, key=lambda variant: variant.seconds or math.inf)
        rows = [
            (*x.parameters.values(), amount(x.seconds, "s") if x.seconds else "", x.verdict)
            for x in done
        ]
        title = f"{len(done)} of {plural(len(self.points), 'variant')}"
        title += ", and then it was cancelled" * (self.is_finished and len(done) < len(self.points))
        best = [f"  best: {done[0].schedule!r}"] if done and done[0].seconds else []
        return Table(title, (*(f">{x}" for x in self.points[0]), ">time", "verdict"), rows, best)

    def plot_so_far(self) -> charts.Plot | None:
        timed = [variant for variant in self.so_far if variant.seconds]
        return self._plot(timed) if timed else None

    def __getitem__(self, index: Any) -> Any:
        return self.wait()[index]

    def __len__(self) -> int:
        return len(self.wait())

    def _plot(self, timed: Sequence[Variant]) -> charts.Plot:
        shown = sorted(timed, key=lambda variant: variant.seconds or 0)[:40]
        title = "Verified times" + f": the best {len(shown)}" * (len(shown) < len(timed))
        return charts.times(title, [(x.label, x.seconds or 0) for x in timed if x in shown])

    def _timed(self) -> list[Variant]:
        if timed := [variant for variant in self.wait() if variant.seconds]:
            return timed
        why = f"The first: {self.so_far[0].verdict}" if self.so_far else "It was cancelled first."
        raise ScheduleError(f"No variant of the sweep ran and was right. {why}")

    def _run(self) -> None:
        try:
            with processes.cancellable(self._cancel):
                for point in self.points:
                    processes.check_cancelled()
                    self.so_far.append(self._tried(point))
                    self.on_progress()
        except Cancelled:
            pass
        except BaseException as error:
            self.failure = error
            raise
        finally:
            self.is_finished = True
            self.on_progress()

    failure: BaseException | None = None

    def _tried(self, point: Mapping[str, Any]) -> Variant:
        schedule = None
        try:
            schedule = self._schedule_for(**point)
            return Variant(point, schedule, *self._judge(schedule))
        except (
            ScheduleError,
            DeviceError,
            KernelError,
            OutOfRangeError,
            InvalidValueError,
        ) as error:
            return Variant(point, schedule, str(error))


def _points(grid: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    usage = 'The parameters of a sweep are a dict of lists, such as {"rows": [2, 4, 8]}.'
    if not isinstance(grid, Mapping) or not all(isinstance(x, Iterable) for x in grid.values()):
        raise ExplorerError(usage)
    axes = [list(itertools.islice(values, _MAX_VARIANTS + 1)) for values in grid.values()]
    if not (axes and all(axes)):
        raise ExplorerError(usage)
    if math.prod(map(len, axes)) > _MAX_VARIANTS:
        raise ExplorerError(f"A sweep has at most {_MAX_VARIANTS:,} variants. Give fewer values.")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*axes)]
