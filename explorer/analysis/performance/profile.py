"""Where a program's time goes: by dispatch, module and line, beside eager PyTorch's."""

from __future__ import annotations

import collections
import functools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from explorer.analysis.ir.stage_text import short_name
from explorer.analysis.kernels import cost
from explorer.analysis.kernels.dispatches import Dispatch, MadeOfOps
from explorer.analysis.performance import charts
from explorer.analysis.tables import Rows, Table, Tabular, amount, module_label, op_names, where
from explorer.errors import ExplorerError
from explorer.graph import Op, Source
from explorer.recording import torch_private
from explorer.runtime.devices import Device


@dataclass(frozen=True)
class Row(MadeOfOps):
    name: str
    seconds: float
    ops: tuple[Op, ...]
    flops: int | None
    bytes: int | None
    dispatch: Dispatch | None = None
    parts: tuple[Row, ...] = ()  # that it sums
    eager: float | None = None  # PyTorch's seconds for the same ops

    @property
    def main_op(self) -> Op | None:
        if self.dispatch:
            return self.dispatch.main_op
        if self.parts:
            return max(self.parts, key=lambda row: row.seconds).main_op
        return cost.main_op(self.ops, any(map(cost.is_product, self.ops)))

    @property
    def source(self) -> Source:
        return op.source if (op := self.main_op) else Source()


class Times(Rows[Row]):
    def __init__(self, rows: Iterable[Row], kind: str) -> None:
        super().__init__(rows)
        self._kind = kind

    def table(self) -> Table:
        whole = sum(row.seconds for row in self) or 1
        has_eager = any(row.eager is not None for row in self)
        times = (">time", ">in eager") if has_eager else (">time",)
        columns = (self._kind, *times, ">share", ">FLOP/s", ">bytes/s", "ops", "mainly from")
        rows = [
            (
                module_label(short_name(row.name)),
                *(amount(x, "s") for x in (row.seconds, row.eager)[: len(times)]),
                f"{row.seconds / whole:.1%}",
                *(amount(x and x / (row.seconds or 1e-9)) for x in (row.flops, row.bytes)),
                op_names(row.ops, 3),
                " in ".join(filter(None, (row.source.place, module_label(row.source.module)))),
            )
            for row in sorted(self, key=lambda row: -row.seconds)
        ]
        return Table(f"Warm time by {self._kind}", columns, rows)


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Tabular):
    """Seconds. Warm times are medians, with the inputs already on the device."""

    device: Device
    rows: Times  # dispatches in order, then ops on the host
    warm: float
    eager: float | None  # opened MLIR has no eager form
    first_call: float | None  # loading the binary and calling it once
    compile: float  # 0 if the binaries came from the cache
    transfer: float | None  # one call's arguments to the device, and its results back
    upload: float  # the weights, once

    @property
    def host(self) -> float:
        return sum(row.seconds for row in self.rows if row.dispatch is None)

    @property
    def overhead(self) -> float:
        """What a warm call spends outside its rows: on launches, copies, fills and waiting."""
        return max(self.warm - sum(row.seconds for row in self.rows), 0.0)

    def by_module(self, depth: int | None = None) -> Times:
        """`depth=1` sums `layer1.0.conv1` into `layer1`."""
        return self._rolled_up(
            "module", lambda x: ".".join(x.module.split(".")[:depth]) or "(model)"
        )

    def by_line(self) -> Times:
        return self._rolled_up("line", lambda source: source.place)

    def by_handle(self) -> dict[int, float]:
        seconds: dict[int, float] = collections.defaultdict(float)
        for row in self.rows:
            if op := row.main_op:
                seconds[op.handle] += row.seconds
        return dict(seconds)

    def roofline(
        self, peak_flops: float | None = None, bandwidth: float | None = None
    ) -> charts.Plot:
        """The roofs, in FLOP/s and bytes a second, default to the best that has been measured."""
        points = [
            charts.Point(
                f"{op_names([x.main_op] if x.main_op else [])} {where([x.source])}",
                x.flops,
                x.bytes,
                x.seconds,
                bool(x.dispatch.matmul_flops),
            )
            for x in self.rows
            if x.dispatch and x.flops and x.bytes and x.seconds
        ]
        if not points:
            raise ExplorerError(
                "No dispatch has a time and a count of FLOPs to plot. That needs arithmetic on "
                "floats."
            )
        if any(roof is not None and not roof > 0 for roof in (peak_flops, bandwidth)):
            raise ExplorerError("peak_flops= and bandwidth= are positive numbers, such as 2e11.")
        gpu = self.device.target.gpu
        flops, bytes = _host_roofs() if not gpu or gpu.kind == "cpu" else (0, 0)
        return charts.roofline(
            f"Roofline on {self.device.name}",
            points,
            peak_flops or max(flops, *(point.flops / point.seconds for point in points)),
            bandwidth or max(bytes, *(point.bytes / point.seconds for point in points)),
        )

    def _rolled_up(self, kind: str, key: Callable[[Source], str]) -> Times:
        groups: dict[str, list[Row]] = collections.defaultdict(list)
        for row in self.rows:
            groups[key(row.source)].append(row)
        rows = [
            Row(
                name,
                sum(row.seconds for row in group),
                tuple(dict.fromkeys(op for row in group for op in row.ops)),
                cost.total(row.flops for row in group),
                cost.total(row.bytes for row in group),
                parts=tuple(group),
                eager=None if self.eager is None else sum(row.eager or 0 for row in group),
            )
            for name, group in groups.items()
        ]
        return Times(sorted(rows, key=lambda row: -row.seconds), kind)

    def table(self) -> Table:
        weights = f", weights {amount(self.upload, 's')} once" if self.upload else ""
        apart = f"Not included: compile {amount(self.compile, 's') if self.compile else 'cached'}"
        title = f"{amount(self.warm, 's')} warm on {self.device.name}"
        if self.eager is not None:
            title += f", {amount(self.eager, 's')} in eager PyTorch"
            apart += f", first call {amount(self.first_call, 's')}"
            apart += f", transfer {amount(self.transfer, 's')} a call{weights}"
        apart += "."
        rest = f"Launching, copying and waiting take the other {amount(self.overhead, 's')}."
        notes = [rest, apart] if self.overhead else [apart]
        return replace(self.rows.table(), title=title, notes=notes)


def seconds_for(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@functools.cache
def _host_roofs() -> tuple[float, float]:
    """What PyTorch reaches on this processor: in a large matmul, and in a large copy."""
    with torch_private.plain_eager():
        square, long = (
            torch.ones(x, dtype=torch.float32, device="cpu") for x in ((1024, 1024), 2**23)
        )
        copy = long.clone()
        multiplying = min(seconds_for(lambda: square @ square) for _ in range(4))
        copying = min(seconds_for(lambda: copy.copy_(long)) for _ in range(4))
    return 2 * 1024**3 / multiplying, 2 * long.nbytes / copying
