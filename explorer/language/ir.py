"""The kernel IR: what one thread does, as ops on immutable scalars and tiles.

It does not depend on the target. The code generator prints it, and the simulator interprets it.

| Op | Operands | Attributes | Result |
|---|---|---|---|
| `size` | | `index` | A dynamic size |
| `workgroup_id`, `thread_id` | | `axis` | An int |
| Those in `ELEMENTWISE` | Broadcast as in NumPy | | |
| `cast` | A value | | In the result's dtype; a float is in the range of an int result |
| `round_to` | A float | `dtype` | The nearest float16 or bfloat16, as a float32 |
| `dot` | n sums, k factors, n·k weights | `dtype` | Each sum plus the factors times its k weights |
| `shuffle` | Tiles | `indices` | The elements at these indices of all operands, flattened |
| `load`, `store` | See `Access` | `buffer`, `otherwise` | |
| `prefetch` | An address | `buffer` | |
| `barrier` | | | |
| `check` | A condition, then ints | `fault` | The call raises if the condition is false |
| `if` | A condition | | What the chosen one of its two blocks yields |
| `for` | Start, stop, initial values | `step`, `until` | The carried values at the end |
| `while` | Initial values | `until` | The carried values at the end |

The block of a `for` takes the counter and the carried values, and that of a `while` the carried
values alone. Each yields the carried values. A loop also ends once the carried value at index
`until` is true.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

import numpy
import torch

from explorer.graph import Frame

# Narrower types exist only in memory: a load widens them and a store rounds or wraps.
BOOL, INT, F32, F64 = DTYPES = torch.bool, torch.int64, torch.float32, torch.float64
NUMPY_DTYPES: dict[torch.dtype, Any] = dict(zip(DTYPES, ("?", "i8", "f4", "f8"), strict=True))
Bounds = tuple[int, int]  # the smallest and the largest value, both included
ANY_INT: Bounds = (-(2**63), 2**63 - 1)

COMPARISONS = ("lt", "le", "eq", "ne")
FLOAT_FUNCTIONS = ("exp", "log", "sqrt", "tanh", "erf", "sin", "cos", "floor", "ceil", "roundeven")
# `div` and `rem` are C's: on ints they round towards zero, and the divisor is never 0 or -1.
# `min` and `max` take ints, and a shift's count is from 0 to 63.
ELEMENTWISE = (
    *("add", "sub", "mul", "div", "rem", "fma", "neg", "abs", "min", "max", "select"),
    *("and", "or", "xor", "shl", "shr", *COMPARISONS, *FLOAT_FUNCTIONS),
)
EFFECTS = ("store", "prefetch", "barrier", "check")


@dataclass(eq=False, slots=True)
class KernelValue:
    """A scalar or a tile. An op or a block defines it, unless it is a constant."""

    dtype: torch.dtype
    shape: tuple[int, ...] = ()
    bounds: Bounds = ANY_INT  # of each element, if it is an int
    constant: numpy.ndarray | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class KernelBuffer:
    """Memory that holds a contiguous tensor."""

    name: str
    space: Literal["input", "result", "shared", "local"]  # each thread has its own local memory
    dtype: torch.dtype
    shape: tuple[KernelValue, ...]  # a size is a constant or the result of a `size` op
    alignment: int = 1  # every access is of whole groups of so many elements

    @property
    def static_length(self) -> int | None:
        sizes = [x.bounds[0] for x in self.shape if x.constant is not None]
        return math.prod(sizes) if len(sizes) == len(self.shape) else None


class CheckFailure(NamedTuple):
    """The error of a failed `check`. The message is a format string for the check's ints."""

    error: type[Exception]
    message: str


@dataclass(eq=False, slots=True)
class KernelBlock:
    arguments: list[KernelValue] = field(default_factory=list)
    ops: list[KernelOp] = field(default_factory=list)
    yields: list[KernelValue] = field(default_factory=list)

    def walk(self) -> Iterator[KernelOp]:
        """Yields every op, each before the ops inside it."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass(eq=False, slots=True)
class KernelOp:
    name: str
    operands: Sequence[KernelValue] = ()
    results: Sequence[KernelValue] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    blocks: Sequence[KernelBlock] = ()
    stack: tuple[Frame, ...] = ()  # the kernel's line first, then those of its helper functions

    def contains(self, *names: str) -> bool:
        """Returns whether this op, or an op inside it, has one of these names."""
        return self.name in names or any(x.name in names for b in self.blocks for x in b.walk())


class Access(NamedTuple):
    """The operands of a load or a store.

    Element `e` of the tile is at `address + sum(e * strides)`. It is accessed only if
    `lows <= e < highs` on every axis, and otherwise a load gives `value` for it.

    A load with an `otherwise` buffer has a `choice` of (condition, offset, other offset). It reads
    its own buffer from the first offset if the condition holds, or else the other from the second.
    """

    value: KernelValue  # what a store writes, or a load's scalar fill
    address: KernelValue
    strides: Sequence[KernelValue]
    lows: Sequence[KernelValue]
    highs: Sequence[KernelValue]
    choice: Sequence[KernelValue] = ()

    @classmethod
    def of(cls, op: KernelOp) -> Access:
        value, address, *rest = op.operands
        n = len((op.results[0] if op.results else value).shape)
        return cls(value, address, rest[:n], rest[n : 2 * n], rest[2 * n : 3 * n], rest[3 * n :])

    @property
    def operands(self) -> list[KernelValue]:
        return [self.value, self.address, *self.strides, *self.lows, *self.highs, *self.choice]


@dataclass(frozen=True, eq=False)
class KernelIr:
    """A kernel, specialized for the types of its arguments and its compile-time parameters."""

    name: str
    frame: Frame  # of the function's first line
    buffers: tuple[KernelBuffer, ...]  # the inputs, then the results, then shared and local memory
    # For each dynamic size: its position in `kernel.sizes_of(arguments, results)`.
    sizes: tuple[int, ...]
    launch: KernelBlock  # defines the sizes, and yields the number of workgroups along three axes
    workgroup: tuple[int, int, int]
    body: KernelBlock  # may use the values that `launch` defines
    is_checked: bool

    def buffers_in(self, *spaces: str) -> list[KernelBuffer]:
        return [buffer for buffer in self.buffers if buffer.space in spaces]

    @property
    def checks(self) -> list[KernelOp]:
        return [op for op in self.body.walk() if op.name == "check"]

    @functools.cached_property
    def stacks(self) -> tuple[tuple[Frame, ...], ...]:
        """Returns the distinct source lines behind the body's ops, each with its callers."""
        return tuple(dict.fromkeys(op.stack for op in self.body.walk() if op.stack))


def constant(number: Any, dtype: torch.dtype) -> KernelValue:
    """Returns the value of a Python number or a NumPy array."""
    if dtype == INT and type(number) is int:
        return KernelValue(dtype, (), (number, number), numpy.array(number, numpy.int64))
    with numpy.errstate(over="ignore"):
        array = numpy.array(number, NUMPY_DTYPES[dtype])
    bounds = (int(array.min()), int(array.max())) if dtype == INT else ANY_INT
    return KernelValue(dtype, array.shape, bounds, array)


def without_dead_ops(block: KernelBlock, needed: set[KernelValue]) -> None:
    """Drops the ops that have no effect and no needed result, and adds to `needed` what is used."""
    needed.update(block.yields)
    kept = []
    for op in reversed(block.ops):
        if op.contains(*EFFECTS, "while") or not needed.isdisjoint(op.results):
            for inner in op.blocks:
                without_dead_ops(inner, needed)
            needed.update(op.operands)
            kept.append(op)
    block.ops = kept[::-1]


def fingerprint(kernel: KernelIr) -> str:
    """Returns a digest that is equal for two kernels with the same code on the same lines."""
    numbers: dict[Any, int] = {}

    def plain(x: Any) -> Any:
        if isinstance(x, KernelValue):
            return plain(x.constant), x.dtype, x.shape, numbers.setdefault(x, len(numbers))
        if isinstance(x, KernelBuffer):
            return (
                x.space,
                x.dtype,
                plain(x.shape),
                x.alignment,
                numbers.setdefault(x, len(numbers)),
            )
        if isinstance(x, KernelIr | KernelBlock | KernelOp):
            return [plain(getattr(x, each.name)) for each in fields(x)]
        if isinstance(x, Mapping | tuple | list):
            return [plain(item) for item in (x.items() if isinstance(x, Mapping) else x)]
        return x.tolist() if isinstance(x, numpy.ndarray) else x

    return hashlib.sha256(repr(plain(kernel)).encode()).hexdigest()
