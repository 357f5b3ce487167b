"""Where a program's time goes: by dispatch, module, line and op, beside eager PyTorch's."""

from __future__ import annotations

import collections
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from explorer import files
from explorer.analysis.performance import charts, timeline
from explorer.analysis.performance.roofs import Roofs, roofs_of
from explorer.analysis.performance.rows import Times
from explorer.analysis.tables import Table, Tabular, amount
from explorer.errors import ExplorerError
from explorer.runtime.devices import Device

OVERHEADS = {
    "between kernels": "barriers, copies and fills between kernels",
    "runtime": "the runtime's allocating, recording of commands and waiting",
    "python": "Python around the compiled code",
    "other": "passing arguments, and noise between the runs that measured these",
}


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Tabular):
    """The times of one call, in seconds. Warm times are medians, with the inputs on the device."""

    device: Device
    rows: Times  # dispatches in order, then ops on the host
    warm: float
    eager: float | None  # opened MLIR has no eager form
    first_call: float | None  # loading the binary and calling it once
    compile: float  # 0 if the binaries came from the cache
    transfer: float | None  # one call's arguments to the device, and its results back
    upload: float  # the weights, once
    inductor: float | None = None  # set by `with_inductor`
    measured_overheads: Mapping[str, float] = field(default_factory=dict)
    spans: Sequence[timeline.TimedRow] = ()
    time_inductor: Callable[[], float] | None = None

    @property
    def host(self) -> float:
        return sum(row.seconds for row in self.rows if row.dispatch is None)

    @property
    def overhead(self) -> float:
        """The part of a warm call that is in no row, or 0 if noise makes the rows longer."""
        return max(self.warm - sum(row.seconds for row in self.rows), 0.0)

    @property
    def overheads(self) -> dict[str, float]:
        """The measured parts of the overhead. "other" is the rest; noise can make it negative."""
        known = sum(row.seconds for row in self.rows) + sum(self.measured_overheads.values())
        return {**self.measured_overheads, "other": self.warm - known}

    def folded(self) -> Times:
        """Returns the rows, with one for each set of kernels in repeated layers."""
        return self.rows.folded()

    def by_module(self, depth: int | None = None) -> Times:
        """Sums the rows of each module. `depth=1` sums `layer1.0.conv1` into `layer1`."""
        return self.rows.summed_by(
            "module", lambda row: ".".join(row.module.split(".")[:depth]) or "(model)"
        )

    def by_class(self) -> Times:
        """Sums the rows of each class of module, such as `Linear`."""
        return self.rows.summed_by("class", lambda row: row.module_class or "(no module)")

    def by_op(self) -> Times:
        """Sums the rows by their main op, such as `mm`."""
        return self.rows.summed_by("op", lambda row: row.op_name or "(no op)")

    def by_line(self) -> Times:
        return self.rows.summed_by("line", lambda row: row.source.place)

    def by_handle(self) -> dict[int, float]:
        seconds: dict[int, float] = collections.defaultdict(float)
        for row in self.rows:
            if op := row.main_op:
                seconds[op.handle] += row.seconds
        return dict(seconds)

    def records(self) -> list[dict[str, Any]]:
        """Returns a dict for each row. `pandas.DataFrame(profile.records())` makes a table."""
        return self.rows.records()

    def save_timeline(self, path: str | os.PathLike[str]) -> Path:
        """Writes one call as Trace Event JSON, which Perfetto and chrome://tracing open."""
        title = f"One call on {self.device.name}"
        files.write_atomically(path, timeline.trace_events(title, self.spans).encode())
        return Path(path)

    def with_inductor(self) -> Profile:
        """Returns this profile with the time of the model under `torch.compile`'s own backend."""
        if self.time_inductor is None:
            raise ExplorerError(
                "Inductor needs the PyTorch model, and this program has none. Profile a program "
                "that was traced from the model in this process."
            )
        return replace(self, inductor=self.time_inductor())

    def roofs(self, remeasure: bool = False) -> Roofs:
        """Returns the device's peak FLOP/s and bytes per second, which are measured only once."""
        return roofs_of(self.device, remeasure)

    def roofline(
        self, peak_flops: float | None = None, bandwidth: float | None = None, narrow: bool = False
    ) -> charts.Plot:
        """Plots each kernel's rate against its FLOPs per byte, under the device's roofs."""
        return roofline(self, peak_flops=peak_flops, bandwidth=bandwidth, narrow=narrow)

    def table(self) -> Table:
        weights = f", weights {amount(self.upload, 's')} once" if self.upload else ""
        apart = f"Not included: compile {amount(self.compile, 's') if self.compile else 'cached'}"
        title = f"{amount(self.warm, 's')} warm on {self.device.name}"
        if self.eager is not None:
            title += f", {amount(self.eager, 's')} in eager PyTorch"
            apart += f", first call {amount(self.first_call, 's')}"
            apart += f", transfer {amount(self.transfer, 's')} a call{weights}"
        if self.inductor is not None:
            title += f", {amount(self.inductor, 's')} with Inductor"
        parts = [
            f"  {'-' * (x < 0) + amount(abs(x), 's'):>9}  {OVERHEADS[name]}"
            for name, x in self.overheads.items()
        ]
        overhead = [f"The other {amount(self.overhead, 's')} is overhead, and in no share:", *parts]
        noise = ["The rows add up to more than that, since they were timed in another run."]
        notes = [*(overhead if self.overhead else noise), f"{apart}."]
        return replace(self.folded().table(), title=title, notes=notes)


def roofline(
    *profiles: Profile,
    peak_flops: float | None = None,
    bandwidth: float | None = None,
    narrow: bool = False,
    **named: Profile,
) -> charts.Plot:
    """Plots the kernels of several profiles on one roofline: `roofline(naive=a, fused=b)`."""
    numbered = {f"program {n + 1}": x for n, x in enumerate(profiles)}
    everything = {"": profiles[0]} if len(profiles) == 1 and not named else numbered | named
    if not everything or not all(isinstance(x, Profile) for x in everything.values()):
        raise ExplorerError(
            "roofline() takes profiles, as in roofline(before=a.profile(x), after=b.profile(x))."
        )
    series = {name: profile.rows.kernels() for name, profile in everything.items()}
    if not any(series.values()):
        raise ExplorerError(
            "No dispatch has a time and a count of FLOPs to plot. That needs arithmetic on floats."
        )
    devices = {x.device.name: x.device for x in everything.values()}
    roofs: dict[Roofs, list[str]] = collections.defaultdict(list)
    for name, device in devices.items():
        own = Roofs.checked(
            roofs_of(device).peak_flops if peak_flops is None else peak_flops,
            roofs_of(device).bandwidth if bandwidth is None else bandwidth,
        )
        roofs[own].append(name)
    lines = {", ".join(names) if len(roofs) > 1 else "": x for x, names in roofs.items()}
    return charts.roofline(f"Roofline on {' and '.join(devices)}", series, lines, narrow)


def seconds_for(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
