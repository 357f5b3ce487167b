"""What a call will cost, read from the compiled code alone: FLOPs, bytes moved and peak memory."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

from explorer.analysis.ir.program_ir import ProgramIr
from explorer.analysis.kernels import cost, launches
from explorer.analysis.kernels.dispatches import Dispatches
from explorer.analysis.performance import charts
from explorer.analysis.performance.roofs import Roofs
from explorer.analysis.performance.rows import Row, Times
from explorer.analysis.tables import Table, Tabular, amount, op_names
from explorer.errors import ExplorerError
from explorer.execution.interpreter import require_conditions
from explorer.execution.plan import HostSegment, Plan
from explorer.graph import Kind, Op, Sizes, Value, is_symbolic
from explorer.graph.sizes import Resizer
from explorer.recording.tracing.trace import Recording


class Memory(NamedTuple):
    """The bytes that are held when a call's memory peaks."""

    weights: int | None
    packed: int | None
    state: int | None
    inputs: int | None
    results: int | None
    temporaries: int | None


_MEMORY = {
    "weights": ("weights", "the program's own copy"),
    "packed": ("packed weights", "repacked or folded once, at load"),
    "state": ("state", "what calls update: as it was traced, and as it is now"),
    "inputs": ("inputs", "the call's arguments"),
    "results": ("results", "with new state, and the copies that a call returns"),
    "temporaries": ("temporaries", "between kernels, as the compiler allocates them"),
}


@dataclass(frozen=True, eq=False, repr=False)
class Cost(Tabular):
    """The FLOPs, bytes moved and peak memory of one call. What depends on the data is None."""

    _program: ProgramIr
    _plan: Plan
    _recording: Recording
    _sizes: Sizes

    @classmethod
    def of(cls, program: ProgramIr, plan: Plan, recording: Recording, given: Sizes) -> Cost:
        """Predicts a call's cost. A dynamic size that is not `given` is the traced example's."""
        dims = (dim for value in recording.graph.inputs for dim in value.type.shape)
        symbols = {symbol for dim in dims if is_symbolic(dim) for symbol in dim.free_symbols}
        sizes = {x: n for x, n in recording.examples.items() if x in symbols} | dict(given)
        require_conditions(plan.conditions, sizes)
        return cls(program, plan, recording, sizes)

    @property
    def sizes(self) -> dict[str, int]:
        """The dynamic sizes, by the names that `explorer.dynamic` gave them or else by symbol."""
        return {name: self._sizes[symbols[0]] for name, symbols in self._symbols.items()}

    def at(self, **sizes: int) -> Cost:
        """Returns the cost at other dynamic sizes, as in `cost.at(T=4096)`."""
        changed: dict[Any, int] = {}
        for name, size in sizes.items():
            if name not in self._symbols:
                raise ExplorerError(
                    f"The program has no dynamic size {name!r}; it has "
                    f"{', '.join(self._symbols) or 'none'}. To name one, trace with "
                    f"explorer.dynamic(x, {name}=dimension)."
                )
            if not isinstance(size, Integral) or int(size) < 1:
                raise ExplorerError(f"{name}= must be a whole number from 1 up, not {size!r}.")
            changed |= dict.fromkeys(self._symbols[name], int(size))
        return self.of(self._program, self._plan, self._recording, {**self._sizes, **changed})

    @functools.cached_property
    def dispatches(self) -> Dispatches:
        """The kernel launches, counted at these sizes."""
        return Dispatches(self._program, self._sizes)

    @property
    def flops(self) -> int | None:
        return cost.total(row.flops for row in self._rows)

    @property
    def bytes(self) -> int | None:
        """The bytes that kernels and host ops read and write, each operand once."""
        return cost.total(row.bytes for row in self._rows)

    @property
    def peak_bytes(self) -> int | None:
        return cost.total(self.memory)

    @functools.cached_property
    def memory(self) -> Memory:
        """The parts of `peak_bytes`. For a GPU, they are those in the GPU's own memory."""
        plan, inputs = self._plan, self._plan.graph.inputs
        count, written = len(self._recording.signature.types), self._recording.writes.values()
        packed, state = plan.at_load.outputs, {inputs[n] for n in written if n >= count}
        groups = set(inputs[count:]) - state, packed, [*state, *state], inputs[:count]
        sent = {value for segment in plan.compiled for value in segment.graph.inputs}
        held = (self._bytes(x for x in group if self._is_local or x in sent) for group in groups)
        moments = list(self._moments())
        if any(None in moment for moment in moments):
            return Memory._make((*held, *map(cost.most, zip(*moments, strict=True))))
        return Memory._make((*held, *max(moments, key=lambda moment: cost.total(moment) or 0)))

    def min_seconds(self, peak_flops: float, bandwidth: float) -> float:
        """Returns a lower bound on the time on a chip with these FLOP/s and bytes per second.

        Kernels run one after another, and each takes its operands from memory, not from a cache.
        """
        roofs = Roofs.checked(peak_flops, bandwidth)
        return sum(roofs.seconds(row.flops, row.bytes) for row in self._rows)

    def roofline(self, peak_flops: float, bandwidth: float) -> charts.Plot:
        """Plots each kernel at the best rate that a chip with these roofs allows it."""
        roofs = Roofs.checked(peak_flops, bandwidth)
        rows = (replace(x, seconds=roofs.seconds(x.flops, x.bytes)) for x in self._rows)
        if not (kernels := Times(rows, "dispatch").kernels()):
            raise ExplorerError("No dispatch has FLOPs to plot. That needs arithmetic on floats.")
        least = amount(self.min_seconds(*roofs), "s")
        return charts.roofline(f"A call takes at least {least}", {"": kernels}, {"": roofs})

    def plot_memory(self, capacity: float | None = None, **sizes: Any) -> charts.Plot:
        """Plots the peak against one dynamic size: `plot_memory(T=[512, 4096], capacity=24e9)`.
        A size that is given one number is held there."""
        listed = [(name, sorted(set(x))) for name, x in sizes.items() if isinstance(x, Iterable)]
        if not self._symbols:
            raise ExplorerError(
                "The program has no dynamic size to plot against. Trace it with one, as in "
                "explorer.dynamic(x, T=1)."
            )
        if len(listed) != 1 or len(listed[0][1]) < 2:
            raise ExplorerError(
                "plot_memory() takes two or more values of one dynamic size, as in "
                f"plot_memory({next(iter(self._symbols))}=[128, 1024, 4096])."
            )
        if capacity is not None and not (isinstance(capacity, Real) and capacity > 0):
            raise ExplorerError(f"capacity= is a number of bytes, such as 24e9, not {capacity!r}.")
        ((name, values),) = listed
        memories = [self.at(**sizes | {name: value}).memory for value in values]
        if any(None in memory for memory in memories):
            raise ExplorerError("The memory depends on sizes that only the data decides.")
        parts = {_MEMORY[x][0]: [getattr(y, x) for y in memories] for x in Memory._fields}
        title = f"Peak memory on {self._plan.target.name}"
        return charts.memory(title, name, values, parts, capacity)

    def table(self) -> Table:
        sizes = ", ".join(f"{name} = {size:,}" for name, size in self.sizes.items())
        peak, parts = self.peak_bytes, self.memory._asdict()
        rows = [
            (label, amount(size, "B"), f"{size / peak:.0%}" if peak else "", meaning)
            for (label, meaning), size in zip(_MEMORY.values(), parts.values(), strict=True)
            if size != 0
        ]
        flops, moved = (_known_sum([getattr(x, y) for x in self._rows], unit) for y, unit in _UNITS)
        unknown = (x.main_op for x in self._rows if None in (x.flops, x.bytes))
        names = op_names(filter(None, unknown))
        return Table(
            f"One call on {self._plan.target.name}{sizes and f' at {sizes}'}: {flops}, "
            f"{moved} moved, {amount(peak, 'B')} of memory at the peak",
            ("memory", ">bytes", ">share", ""),
            rows,
            [f"The work of {names} is not counted, since it cannot be read from the code."]
            * bool(names),
        )

    @functools.cached_property
    def _symbols(self) -> dict[str, list[Any]]:
        inputs, found = self._recording.graph.inputs, dict[str, list[Any]]()
        for (position, axis), name in self._recording.size_names.items():
            if (dim := inputs[position].type.shape[axis]) in self._sizes:
                found.setdefault(name, []).append(dim)
        named = {symbol for symbols in found.values() for symbol in symbols}
        return found | {str(x): [x] for x in sorted(self._sizes.keys() - named, key=str)}

    @functools.cached_property
    def _rows(self) -> list[Row]:
        rows = [Row(x.name, 0, x.ops, x.flops, x.bytes, x) for x in self.dispatches]
        for op in self._host_ops:
            if op.kind is not Kind.ASSERTION:
                sized = self._resizer.op(op)
                flops = 0 if op.kind is Kind.RANDOM else cost.flops(sized)
                recorded = self._program.graph.all_ops[op.handle]
                rows.append(Row(op.name, 0, (recorded,), flops, cost.bytes_moved(sized)))
        return rows

    @property
    def _host_ops(self) -> list[Op]:
        return [op for x in self._plan.each_call if isinstance(x, HostSegment) for op in x.ops]

    @property
    def _is_local(self) -> bool:
        """Whether the device works in the host's memory."""
        return self._plan.target.setting("iree-hal-target-device") in ("local", "")

    @functools.cached_property
    def _resizer(self) -> Resizer:
        return Resizer.to(self._sizes)

    def _bytes(self, values: Iterable[Value]) -> int | None:
        types = (self._resizer.type(value.type) for value in values)
        return cost.total(x.numel * x.dtype.itemsize if x.is_static else None for x in types)

    def _moments(self) -> Iterator[tuple[int | None, int | None]]:
        """Yields the bytes of results and of temporaries at each step of a call, as `Run` and
        `Program` hold them. A segment's results are kept until the call ends."""
        plan, recording, is_local = self._plan, self._recording, self._is_local
        arguments = plan.graph.inputs[: len(recording.signature.types)]
        is_stateful = any(n >= len(arguments) for n in recording.writes.values())
        copied = (x for x in arguments if is_stateful or x not in plan.donated)
        on_host: set[Value] = set(copied if recording.writes and is_local else ())
        results: int | None = 0
        for part in self._program.parts:
            if isinstance(part, HostSegment):
                for op in part.ops:
                    on_host.update(op.results)
                    yield results, self._bytes(on_host) if is_local else 0
                    on_host.difference_update(plan.dead_after.get(op, ()))
                continue
            allocated = launches.allocations(part.call(self._sizes))
            results = cost.total((results, allocated.results))
            live = on_host if is_local else on_host.intersection(part.graph.inputs)
            yield results, cost.total((self._bytes(live), allocated.temporaries))
        returned = self._bytes(x for x in recording.returned if type(x) is Value)
        yield (cost.total((results, returned)), self._bytes(on_host)) if is_local else (results, 0)


_UNITS = (("flops", "FLOP"), ("bytes", "B"))


def _known_sum(counts: Sequence[int | None], unit: str) -> str:
    return "at least " * (None in counts) + amount(sum(filter(None, counts)), unit)
