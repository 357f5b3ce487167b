"""The rows of a profile, and their sums over repeated layers, modules, lines and ops."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from explorer.analysis.ir.stage_text import short_name
from explorer.analysis.kernels import cost
from explorer.analysis.kernels.dispatches import Dispatch, MadeOfOps
from explorer.analysis.performance.charts import KernelGroup, Point
from explorer.analysis.tables import Rows, Table, amount, module_label, op_names
from explorer.graph import Op, Source

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")  # a whole part of a module's path
_KERNEL_KIND = re.compile(r"(?:dispatch_\d+_|loops_\d+_)?([a-z_]+?)(?:_(?:\d|D|[fi]\d).*)?$")


@dataclass(frozen=True)
class Row(MadeOfOps):
    name: str
    seconds: float
    ops: tuple[Op, ...]
    flops: int | None
    bytes: int | None
    dispatch: Dispatch | None = None
    parts: tuple[Row, ...] = ()  # the rows that this one sums
    eager: float | None = None  # PyTorch's seconds for the same ops
    repeats: tuple[Row, ...] = ()  # the rows of repeated layers, if this one folds them

    @classmethod
    def sum_of(cls, name: str, rows: Sequence[Row], is_fold: bool = False) -> Row:
        is_timed = all(row.eager is not None for row in rows)
        return cls(
            name,
            sum(row.seconds for row in rows),
            tuple(dict.fromkeys(op for row in rows for op in row.ops)),
            cost.total(row.flops for row in rows),
            cost.total(row.bytes for row in rows),
            parts=tuple(rows),
            eager=sum(row.eager or 0 for row in rows) if is_timed else None,
            repeats=tuple(rows) if is_fold else (),
        )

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

    @property
    def count(self) -> int:
        return len(self.repeats) or 1

    @property
    def module(self) -> str:
        """The path of the main op's module. Folded layers have a range, as in `h.[0-11].mlp`."""
        return _merged_path([row.source.module for row in self.repeats or (self,)])

    @property
    def module_class(self) -> str:
        return scopes[-1].kind if (scopes := self.source.scopes) else ""

    @property
    def op_name(self) -> str:
        return op_names([op]) if (op := self.main_op) else ""


class Times(Rows[Row]):
    """Rows of a profile. The table shows the slowest first."""

    def __init__(self, rows: Iterable[Row], kind: str) -> None:
        super().__init__(rows)
        self._kind = kind

    def folded(self) -> Times:
        """Sums the rows that do the same work at the same line of repeated layers."""

        def key(row: Row) -> Hashable:
            name = _INDEX.sub("*", row.name) if self._kind != "dispatch" else row.dispatch is None
            place = _INDEX.sub("*", row.source.module), row.source.place
            work = tuple(op.name for op in cost.without_views(row.ops)), row.flops, row.bytes
            return name, place, work, row.dispatch and _kernel_kind(row.dispatch)

        def name(rows: list[Row]) -> str:
            return _merged_path([x.name for x in rows]) if self._kind == "module" else rows[0].name

        groups = self._grouped(key).values()
        rows = (Row.sum_of(name(x), x, is_fold=True) if x[1:] else x[0] for x in groups)
        return Times(rows, self._kind)

    def summed_by(self, kind: str, key: Callable[[Row], str]) -> Times:
        rows = (Row.sum_of(name, group) for name, group in self._grouped(key).items())
        return Times(sorted(rows, key=lambda row: -row.seconds), kind)

    def _grouped(self, key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
        groups = collections.defaultdict(list)
        for row in self:
            groups[key(row)].append(row)
        return groups

    def records(self) -> list[dict[str, Any]]:
        """Returns a dict of plain values for each row, as `pandas.DataFrame` takes them."""
        return [
            {
                "name": short_name(row.name),
                "seconds": row.seconds,
                "eager_seconds": row.eager,
                "flops": row.flops,
                "bytes": row.bytes,
                "count": row.count,
                "op": row.op_name,
                "module": row.module,
                "class": row.module_class,
                "line": row.source.place,
                "phase": row.source.phase,
            }
            for row in self
        ]

    def kernels(self) -> list[KernelGroup]:
        """Returns the roofline's points, in groups of repeated layers, the slowest group first."""
        timed = (x for x in self if x.dispatch and x.flops and x.bytes and x.seconds)
        groups = sorted(Times(timed, self._kind).folded(), key=lambda row: -row.seconds)
        return [
            KernelGroup(_label(group), [_point(row) for row in group.repeats or (group,)])
            for group in groups
        ]

    def table(self) -> Table:
        whole = sum(row.seconds for row in self) or 1
        cells: dict[str, Callable[[Row], object]] = {
            self._kind: lambda row: module_label(short_name(row.name)),
            ">count": lambda row: row.count,
            ">time": lambda row: amount(row.seconds, "s"),
            ">in eager": lambda row: amount(row.eager, "s"),
            ">share": lambda row: f"{row.seconds / whole:.1%}",
            ">FLOP/s": lambda row: amount(row.flops and row.flops / (row.seconds or 1e-9)),
            ">bytes/s": lambda row: amount(row.bytes and row.bytes / (row.seconds or 1e-9)),
            "ops": lambda row: op_names(cost.without_views(row.ops), 3),
            "mainly from": lambda row: " in ".join(
                filter(None, (row.source.place, module_label(row.module)))
            ),
        }
        if not any(row.repeats for row in self):
            del cells[">count"]
        if all(row.eager is None for row in self):
            del cells[">in eager"]
        slowest = sorted(self, key=lambda row: -row.seconds)
        rows = [[cell(row) for cell in cells.values()] for row in slowest]
        return Table(f"Warm time by {self._kind}", list(cells), rows)


def _merged_path(paths: Sequence[str]) -> str:
    """Merges paths that differ in their indices: `h.0.mlp` and `h.1.mlp` give `h.[0-1].mlp`."""

    def merged(parts: Sequence[str]) -> str:
        if len(set(parts)) == 1:
            return parts[0]
        numbers = sorted(set(map(int, parts)))
        if numbers[-1] - numbers[0] == len(numbers) - 1:
            return f"[{numbers[0]}-{numbers[-1]}]"
        shown = numbers if len(numbers) <= 4 else (*numbers[:2], "…", numbers[-1])
        return f"[{','.join(map(str, shown))}]"

    return ".".join(map(merged, zip(*(path.split(".") for path in paths), strict=True)))


def _kernel_kind(dispatch: Dispatch) -> str:
    """Returns a kernel's name without its number and sizes, such as "reduction"."""
    found = _KERNEL_KIND.match(short_name(dispatch.kernel.rpartition("/")[2]))
    return found[1].replace("_", " ").removesuffix(" like") if found else ""


def _label(row: Row) -> str:
    """Labels a row with its dispatch's number, which tells two kernels of one op apart."""
    dispatch = (row.repeats or (row,))[0].dispatch
    assert dispatch
    kind = _kernel_kind(dispatch)
    name = row.op_name.replace("scaled_dot_product_", "")
    is_implied = not kind or name.split("_")[-1].startswith(kind.split()[-1])
    what = name if is_implied else f"{name} ({kind})"
    times = f" ×{row.count}" if row.repeats else ""
    return f"#{dispatch.index} {what}{times}\n{module_label(row.module) or row.source.place}"


def _point(row: Row) -> Point:
    assert row.flops and row.bytes
    return Point(_label(row).replace("\n", " in "), row.flops, row.bytes, row.seconds)
