"""Probes eager's kernels with dummy values, to learn if they accept a call, and its strides.

PyTorch's shape functions check less than its kernels do: few look at dtypes, none knows which
dtypes a kernel was built for, and some give other strides. A large call is probed with a miniature:
the same call at small sizes. That keeps recording cheap.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy
import torch

from explorer.graph import exact, leaves, map_arguments, map_leaves
from explorer.recording import torch_private
from explorer.recording.geometry import Geometry
from explorer.recording.memo import Memo
from explorer.recording.shapes import schemas
from explorer.recording.shapes.dense import is_dense

_SMALL = 2**14  # total elements up to which a call is probed at its real size
_MAX_ELEMENTS = 2**22  # the same, for a call that has no miniature
_MAX_UNARY_ELEMENTS = 2**28  # the same, for one on a single tensor, which takes linear time
_KEPT_SIZE = 4  # a miniature keeps the sizes up to this one
_SIZE_TYPES = ("int", "SymInt", "List[int]", "List[SymInt]")
# These kernels trust the sizes that PyTorch gives them, and a miniature keeps no sum or product.
_UNCHECKED_SIZES = ("backward", "mkldnn", "pack", "_thnn", "_fft_")
_DTYPE_MAXIMA = [2.0**7 - 1, 2.0**8 - 1, 2.0**15 - 1, 65504.0, 2.0**31 - 1, 2.0**63, 3.4028235e38]
_BOUNDS = sorted(
    [-math.inf, *(-x for x in _DTYPE_MAXIMA), -5e-324, 0.0, 1.0, *_DTYPE_MAXIMA, 1.797e308]
)

_COPY: Any = torch.ops.aten.copy_.default


class ProbeResult(NamedTuple):
    """Eager's error or result geometries for a probe. Both are empty if eager was not run."""

    error: Exception | None = None
    results: tuple[Geometry, ...] = ()


_results: Memo[ProbeResult] = Memo()  # of the calls that eager accepted
_accepted_dtypes: Memo[bool] = Memo()


class Shared(NamedTuple):
    """A tensor in the storage that a call writes to."""

    geometry: Geometry


class Probe(NamedTuple):
    """A call to try in eager, with a static geometry in place of each tensor."""

    op: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def tensors(self) -> list[Geometry]:
        return _geometries((self.args, *self.kwargs.values()))

    @property
    def shared(self) -> list[Geometry]:
        return [x.geometry for x in leaves((self.args, *self.kwargs.values())) if type(x) is Shared]

    def map(self, convert: Callable[[Any], Any]) -> Probe:
        return Probe(self.op, *map_arguments(convert, self.args, self.kwargs))


def range_of(number: float) -> int:
    """Returns a bucket that is equal for numbers of one sign that fit the same dtypes."""
    return bisect.bisect_left(_BOUNDS, number) if number == number else -1


def answer(call: Probe, results: Any, has_shapes: Callable[[Probe], bool]) -> ProbeResult:
    """Probes eager with a call whose `results` have been inferred.

    `has_shapes` says whether PyTorch's shape functions accept a call.
    """
    if getattr(call.op, "namespace", None) != "aten":
        return ProbeResult()  # a user's own kernel may do more than compute
    if "backward" in call.op.name() and torch_private.running_autograd_node() is not None:
        return ProbeResult()  # its forward op was probed, and dummy saved tensors could crash it
    elements = _elements([*call.tensors, *_geometries(results)])
    small = _miniature(call) if elements > _SMALL else None
    if small is None:
        return _run_probe(call) if elements <= _MAX_ELEMENTS else ProbeResult()
    if not (found := _run_probe(small)).error:
        return found
    is_permuted = any(x.permuted_order() for x in call.tensors)
    affordable = _MAX_UNARY_ELEMENTS if len(call.tensors) == 1 else _MAX_ELEMENTS
    if has_shapes(small) or (is_permuted and elements <= affordable):  # for its strides
        return _run_probe(call)
    # The miniature is at fault, as for a convolution in groups. The dtypes are left to be checked.
    key = call.op, (dtypes := tuple(x.dtype for x in call.tensors))
    if _accepted_dtypes.get(key) or (len(set(dtypes)) == 1 and dtypes[0].is_floating_point):
        return ProbeResult()
    found = _run_probe(call)
    _accepted_dtypes.keep(key, not found.error)
    return found


def overlap_error(call: Probe) -> Exception | None:
    """Returns any overlap error. Eager checks only dense tensors, after resizing `out=`."""
    dense = [x for x in call.shared if x._replace(offset=0).memory_order() is not None]
    meet = any(a.offset < b.span and b.offset < a.span for a, b in itertools.combinations(dense, 2))
    if not meet and not schemas.out_arguments(call.op):
        return None
    if len(set(call.shared)) == 1 and (schemas.is_pointwise(call.op) or call.op is _COPY):
        return None
    error = error_of(call)
    return error if "memory location" in str(error) else None


def error_of(call: Probe) -> Exception | None:
    """Returns the error that eager raises for all the dummy values tried, or None."""
    return _run_probe(call).error


def _run_probe(call: Probe) -> ProbeResult:
    args, kwargs = map_arguments(exact, call.args, call.kwargs)
    key = call.op, args, tuple(kwargs.items()), torch.get_default_dtype()
    if known := _results.get(key):
        return known
    errors = []
    for value in _values_to_try(call):
        try:
            with torch_private.plain_eager(), _preserving_rng(call):
                return _results.keep(key, ProbeResult(results=_run(call, value)))
        except (torch.linalg.LinAlgError, MemoryError, Warning):
            return _results.keep(key, ProbeResult())
        except Exception as error:
            errors.append(error)
    return ProbeResult(errors[0])


def _values_to_try(call: Probe) -> tuple[int, ...]:
    """Returns the dummy values. Zero is a valid index and needs no memory; one is a divisor."""
    if str(call.op).startswith(("aten.linalg", "aten._linalg", "aten.lu_")):
        return (1,)
    return (0, 1) if _elements(call.tensors) <= _MAX_ELEMENTS else (0,)


def _preserving_rng(call: Probe) -> Any:
    return torch.random.fork_rng(devices=()) if schemas.may_use_rng(call.op) else nullcontext()


def _run(call: Probe, value: int) -> tuple[Geometry, ...]:
    shared = call.shared
    memory = {x.dtype: _filled(max(y.span for y in shared), value, x.dtype) for x in shared}

    def stand_in(leaf: Any) -> Any:
        if type(leaf) is Shared:
            flat, leaf = memory[leaf.geometry.dtype], leaf.geometry
        elif type(leaf) is Geometry:
            flat = _filled(leaf.span, value, leaf.dtype)
        else:
            return leaf
        return flat.as_strided(leaf.shape, leaf.strides, leaf.offset)

    _, args, kwargs = call.map(stand_in)
    results = filter(torch.is_tensor, leaves(call.op(*args, **kwargs)))
    return tuple(Geometry.of(x) for x in results if is_dense(x))


def _filled(count: int, value: int, dtype: torch.dtype) -> torch.Tensor:
    if count > _SMALL and not value:  # NumPy's zeros are given pages only as they are written
        return torch.from_numpy(numpy.zeros(count * dtype.itemsize, numpy.uint8)).view(dtype)
    return (torch.ones if value else torch.zeros)(count, dtype=dtype, device="cpu")


def _miniature(call: Probe) -> Probe | None:
    """Returns the call at small sizes that keep their equalities and order, or None."""
    if any(part in call.op.name() for part in _UNCHECKED_SIZES) and not schemas.is_pointwise(
        call.op
    ):
        return None
    formal = schemas.parameters(call.op)
    given = dict(zip((name for name, *_ in formal), call.args, strict=False)) | dict(call.kwargs)
    counts = {
        name
        for name, type_, *_ in formal
        if name in given and type_.removeprefix("Optional[").startswith(_SIZE_TYPES)
    }
    shapes = [x.shape for x in call.tensors]
    kept = max([_KEPT_SIZE, *map(len, shapes)])  # a number may be that of a dimension
    numbers = leaves([shapes, [given[name] for name in counts]])
    large = sorted({abs(n) for n in numbers if type(n) is int and abs(n) > kept})
    if not large:
        return None
    sizes = {sign * n: sign * (kept + 1 + i) for i, n in enumerate(large) for sign in (1, -1)}

    def shrink(name: str, argument: Any) -> Any:
        def shrunk(x: Any) -> Any:
            if type(x) is Geometry:
                return x.with_shape([sizes.get(n, n) for n in x.shape])
            return sizes.get(x, x) if name in counts else x

        return map_leaves(shrunk, argument)

    small = {name: shrink(name, argument) for name, argument in given.items()}
    kwargs = {name: small.pop(name) for name in call.kwargs}
    return Probe(call.op, tuple(small.values()), kwargs)


def _geometries(nest: Any) -> list[Geometry]:
    return [x for x in leaves(nest) if type(x) is Geometry]


def _elements(tensors: list[Geometry]) -> int:
    return sum(max(math.prod(x.shape), x.span) for x in tensors)
