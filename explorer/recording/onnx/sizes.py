"""Dynamic sizes. The recorder answers questions about a size from an example of it, and an ONNX
file has no examples. They are made up, and changed when a node needs others."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import sympy
import torch

from explorer.graph import TensorType, is_symbolic, resolve
from explorer.recording.geometry import plain_number
from explorer.recording.ops.tensor import LazyTensor, recorder_of
from explorer.recording.tracing.call import active_tracer

Size = Any  # int | torch.SymInt
_MAX_EXAMPLE = 2048  # that is tried one by one


class NeedsOtherExamples(BaseException):
    """Ends a recording, which starts again with these examples for some of the symbols."""

    def __init__(self, examples: Mapping[sympy.Symbol, int], is_fixed: bool = False) -> None:
        """`is_fixed` says that the model admits no other sizes."""
        self.examples, self.is_fixed = examples, is_fixed


class Examples:
    """The example of each dynamic size, by a key that is the same in each attempt to record."""

    def __init__(self) -> None:
        self.sizes: dict[Hashable, int] = {}
        self.fixed: set[Hashable] = set()
        self.are_given = False  # by the user, for the inputs
        self.keys: dict[sympy.Symbol, Hashable] = {}  # of this attempt's symbols
        # Sizes that may broadcast. Any other is taken to equal the sizes that it meets.
        self.may_be_one: set[sympy.Symbol] = set()
        self.assumed: set[Any] = set()  # the facts that nodes have asked for

    def is_needed(self, relation: Any) -> bool:
        """PyTorch asks whether a computed size is at least 2 only to choose strides."""
        return relation in self.assumed or not (
            isinstance(relation, sympy.Ge) and relation.rhs == 2
        )

    def learn(self, need: NeedsOtherExamples) -> None:
        changed = {self.keys[symbol]: size for symbol, size in need.examples.items()}
        self.sizes |= changed
        self.fixed |= changed.keys() if need.is_fixed else set()
        self.keys, self.may_be_one = {}, set()


EXAMPLES: ContextVar[Examples] = ContextVar("examples")  # of the recording in progress


def assume(holds: Any, otherwise: str) -> None:
    """Makes each call check a fact about sizes. Raises ValueError if it can never hold."""
    relation = sympy.sympify(plain_number(holds))
    if relation is sympy.true:
        return
    if relation is sympy.false:
        raise ValueError(otherwise)
    symbols = _symbols()
    if isinstance(relation, sympy.Eq) and len(relation.free_symbols) == 1:
        difference = relation.lhs - relation.rhs
        if difference.is_polynomial() and (roots := sympy.solve(difference)):
            raise NeedsOtherExamples({x: int(roots[0]) for x in relation.free_symbols}, True)
    if not resolve(relation, symbols.examples):
        if not (found := _solution(relation, symbols.examples)):
            raise ValueError(otherwise)
        raise NeedsOtherExamples(found)
    symbols.require(relation)
    EXAMPLES.get().assumed.add(relation)


def prefer(holds: Any) -> None:
    """Changes made-up examples so that a fact holds for them. A call need not meet it."""
    relation, examples = sympy.sympify(plain_number(holds)), EXAMPLES.get(Examples())
    if not relation.free_symbols or resolve(relation, _symbols().examples):
        return
    found = _solution(relation, _symbols().examples)
    if found and not examples.are_given:
        raise NeedsOtherExamples(found)


def _symbols() -> Any:
    tracer = active_tracer()
    assert tracer and tracer.symbols
    return tracer.symbols


def _solution(relation: Any, examples: Mapping[Any, int]) -> dict[Any, int] | None:
    """Changes one symbol, the newest first, or else gives all of them one value."""
    free = [x for x in reversed(list(examples)) if x in relation.free_symbols]
    groups = [*([x] for x in free), free] if free[1:] else [free]
    a, b = (int(resolve(side, examples)) for side in relation.args)

    def likely(size: int) -> Sequence[int]:
        scaled = [int(size * 2.0**k) for step in range(1, 12) for k in (step, -step)]
        return [*scaled, a, b, size + a - b, size + b - a]

    for candidates, group in itertools.product((likely, lambda _: range(_MAX_EXAMPLE)), groups):
        for size in candidates(examples[group[0]]):
            changed = dict.fromkeys(group, size)
            if size > 1 and resolve(relation, {**examples, **changed}):
                return changed
    return None


def is_one(size: Size) -> bool:
    """Asks nothing of a dynamic size, unlike `size == 1`."""
    return plain_number(size) == 1


def is_at_most(a: Size, b: Size) -> bool:
    """Returns whether a <= b holds whenever no dynamic size is 0."""
    gap = sympy.sympify(plain_number(b) - plain_number(a))
    positive = {x: sympy.Dummy(integer=True, nonnegative=True) + 1 for x in gap.free_symbols}
    return bool(sympy.expand(gap.xreplace(positive)).is_nonnegative)


def are_same(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """Returns whether two shapes are equal whatever the dynamic sizes."""
    pairs = zip(map(plain_number, a), map(plain_number, b), strict=False)
    return len(a) == len(b) and all(x == y or sympy.expand(x - y) == 0 for x, y in pairs)


def common_size(a: Size, b: Size) -> Size:
    """Requires two sizes to be equal, and returns the simpler."""
    if not are_same([a], [b]):
        assume(a == b, f"the sizes {a} and {b} must be equal")
    return min(a, b, key=lambda x: (not isinstance(x, int), len(str(x)), str(x)))


def reshaped(x: torch.Tensor, shape: Sequence[Size]) -> torch.Tensor:
    """`reshape` for a shape that is known to fit. PyTorch's own compares dynamic sizes to choose
    strides, and each answer would become a condition on later calls."""
    if tuple(map(plain_number, x.shape)) == (sizes := tuple(map(plain_number, shape))):
        return x
    if type(x) is not LazyTensor:
        return x.reshape(shape)
    recorder, type_ = recorder_of(x), TensorType(sizes, x.dtype)
    with recorder.recording():
        value = recorder.record(torch.ops.aten.view.default, (recorder.value(x), sizes), type_)
        return recorder.wrap(value)


def flattened(x: torch.Tensor, axis: int) -> torch.Tensor:
    """Returns the matrix whose columns are the dimensions from `axis` on."""
    return reshaped(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


def with_size(x: torch.Tensor, axis: int, size: Size) -> torch.Tensor:
    """Returns the tensor, with its size along an axis written as `size`, which must equal it."""
    shape = list(x.shape)
    common_size(shape[axis], size)
    shape[axis] = size
    return reshaped(x, shape)


def broadcastable(*operands: Any) -> list[Any]:
    """Returns the operands with sizes that PyTorch can broadcast. Numbers pass through."""
    found = list(operands)
    for axis in range(-max(getattr(x, "ndim", 0) for x in found), 0):
        places = [n for n, x in enumerate(found) if getattr(x, "ndim", 0) >= -axis]
        places = [n for n in places if not is_one(found[n].shape[axis])]
        sizes = [found[n].shape[axis] for n in places]
        if len(distinct := set(map(plain_number, sizes))) < 2:
            continue
        if {x for x in distinct if is_symbolic(x)} <= EXAMPLES.get(Examples()).may_be_one:
            for n, x in zip(places, _stretched([found[n] for n in places], axis), strict=True):
                found[n] = x
            continue
        size = sizes[0]
        for other in sizes[1:]:
            size = common_size(size, other)
        for n in places:
            found[n] = with_size(found[n], axis, size)
    return found


def _stretched(tensors: Sequence[torch.Tensor], axis: int) -> list[torch.Tensor]:
    """Broadcasts along an axis on which a dynamic size is 1 in some calls and not in others."""
    sizes, symbols = [x.shape[axis] for x in tensors], _symbols()
    for a, b in itertools.combinations(dict.fromkeys(map(plain_number, sizes)), 2):
        if type(a) is type(b) is int:
            raise ValueError(f"the sizes {a} and {b} cannot be broadcast")
        symbols.require(sympy.Or(sympy.Eq(a, b), sympy.Eq(a, 1), sympy.Eq(b, 1)))
    fixed = [size for size in sizes if isinstance(size, int)]
    size = fixed[0] if fixed else functools.reduce(torch.sym_max, sizes)
    return [
        x if isinstance(n, int) else x.index_select(axis, torch.arange(size) % number(n))
        for x, n in zip(tensors, sizes, strict=True)
    ]


def number(size: Size, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """Returns a size as a scalar tensor."""
    return torch.scalar_tensor(size, dtype=torch.int64).to(dtype)


def require_room(size: Size, window: int, stride: int) -> None:
    """Requires a window to fit. The example of a dynamic size is made to fit two, since PyTorch
    treats a result of size 1 as a special case."""
    prefer(size >= window + stride)
    if not is_at_most(window, size):
        assume(size >= window, f"its window of {window} is larger than its input of {size}")
