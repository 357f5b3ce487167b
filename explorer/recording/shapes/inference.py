"""Infers the geometry of an op's results, without computing them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NoReturn

import torch

from explorer import forks
from explorer.graph import Source, exact, is_symbolic, leaves, map_arguments, map_leaves, resolve
from explorer.recording import torch_private
from explorer.recording.geometry import Geometry
from explorer.recording.host import as_nested
from explorer.recording.memo import Memo
from explorer.recording.shapes import argument_checks, eager_probe, schemas
from explorer.recording.shapes.eager_probe import Probe, Shared
from explorer.recording.shapes.missing import SHAPE_FUNCTIONS
from explorer.recording.shapes.symbols import Symbols

# They compare sizes with thresholds only to pick the library that eager would call.
_CHOOSE_A_BACKEND = (
    torch.ops.aten.convolution.default,
    torch.ops.aten.convolution_backward.default,
)
_cache: Memo[Any] = Memo()
# The fake mode is shared and keeps state while an op runs.
_lock = forks.released_in_child(threading.RLock())


class NeedsData(Exception):
    """Only running the op can tell its results' shapes."""


def infer(
    target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], symbols: Symbols | None
) -> Any:
    """Returns the results' geometries. The arguments hold geometries in place of tensors."""
    if symbols is not None and _mentions_symbols((args, *kwargs.values())):
        return _infer(target, args, kwargs, symbols)
    exact_args, exact_kwargs = map_arguments(exact, args, kwargs)
    key = (target, exact_args, tuple(exact_kwargs.items()), torch.get_default_dtype())
    found = _cache.get(key)
    return _cache.keep(key, _infer(target, args, kwargs, None)) if found is None else found


def confirmed(
    target: Any, args: Any, kwargs: Mapping[str, Any], results: Any, symbols: Symbols | None
) -> Any:
    """Returns the inferred `results` with eager's strides. Raises if eager rejects the call."""
    call = _call(target, args, kwargs, symbols)
    error, eagers = _answer(call, results, symbols)
    if error:
        _raise_or_need_data(call, error)
    if len(eagers) != sum(x is not None for x in leaves(results)):
        return results
    remaining, examples = iter(eagers), symbols.examples if symbols else {}
    return as_nested(results, lambda inferred: _with_layout_of(next(remaining), inferred, examples))


def _with_layout_of(eagers: Geometry, inferred: Geometry, examples: Mapping[Any, int]) -> Geometry:
    """Returns `inferred` in the layout of eager's result, which may have other sizes."""
    if eagers.shape == inferred.shape:
        return inferred._replace(strides=eagers.strides)
    if len(eagers.shape) != len(inferred.shape) or 0 in (*eagers.shape, *inferred.shape):
        return inferred
    ours = _at_examples(inferred, examples).with_shape(eagers.shape)
    if ours.significant_strides == eagers.with_shape(eagers.shape).significant_strides:
        return inferred
    return inferred._replace(strides=eagers.with_shape(inferred.shape).strides)


def confirm_call(
    op: Any, args: Any, kwargs: Mapping[str, Any], results: Any, symbols: Symbols | None
) -> None:
    """Raises if eager refuses a call that takes no indices or counts."""
    if error := _answer(_call(op, args, kwargs, symbols), results, symbols).error:
        raise error


def confirm_write(
    op: Any, args: Any, kwargs: Mapping[str, Any], results: Any, symbols: Symbols | None
) -> None:
    """Raises if eager would compute the `results`, but not write them where `op` does."""
    call = _call(op, args, kwargs, symbols)
    if error := _answer(call, results, symbols).error:
        variant = Probe(
            schemas.functional_variant(op), call.args, schemas.without_outs(op, call.kwargs)
        )
        if not _answer(variant, results, symbols).error:
            raise error


def confirm_overlap(op: Any, args: Any, kwargs: Mapping[str, Any], symbols: Symbols | None) -> None:
    """Raises if eager rejects the overlap between the `Shared` arguments."""
    if error := eager_probe.overlap_error(_call(op, args, kwargs, symbols)):
        raise error


def _answer(call: Probe, results: Any, symbols: Symbols | None) -> eager_probe.ProbeResult:
    sized = map_leaves(lambda x: _at_examples(x, symbols.examples), results) if symbols else results
    return eager_probe.answer(call, sized, _has_shapes)


def promised(function: Any, args: tuple[Any, ...], symbols: Symbols | None) -> Any:
    """Returns the geometries that a user's shape function gives. Its errors propagate."""
    return _run_symbolic(function, args, {}, symbols or Symbols(Source))


def data_dependent_dims(
    target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], symbols: Symbols | None
) -> list[list[Any]] | None:
    """Returns a token for each result and dimension. Equal data-dependent sizes share a token.

    A static size's token is None. If PyTorch cannot tell, the function returns None.
    """
    examples = symbols.examples if symbols else {}
    args, kwargs = map_arguments(lambda leaf: _at_examples(leaf, examples), args, kwargs)
    try:
        results = _run_fake(torch_private.fake_mode(torch_private.ShapeEnv()), target, args, kwargs)
    except Exception:
        return None
    shapes = [result.shape for result in leaves(results) if result is not None]
    return [[dim if is_symbolic(dim) else None for dim in shape] for shape in shapes]


def _infer(
    target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], symbols: Symbols | None
) -> Any:
    try:
        if symbols is None:
            with _lock:
                return _run_fake(_static_mode(), target, args, kwargs)
        results = _run_symbolic(target, args, kwargs, symbols)
    except torch_private.UNKNOWN_SHAPE:
        raise NeedsData from None
    except Exception:
        pass
    else:
        dims = (dim for x in leaves(results) if type(x) is Geometry for dim in x.shape)
        if any(is_symbolic(dim) and dim.free_symbols - symbols.examples.keys() for dim in dims):
            raise NeedsData  # PyTorch has made up a symbol for a size that the data decides
        return results
    # Either the call is wrong, and eager has the error that users know, or inference is.
    call = _call(target, args, kwargs, symbols)
    _raise_or_need_data(call, eager_probe.error_of(call))


def _raise_or_need_data(call: Probe, error: Exception | None) -> NoReturn:
    """Raises eager's error, or NeedsData if dummy indices or counts may have caused it."""
    has_counts = any(not x.dtype.is_floating_point for x in call.tensors)
    if error is None or (has_counts and not isinstance(error, NotImplementedError)):
        raise NeedsData
    raise error


def _call(target: Any, args: Any, kwargs: Mapping[str, Any], symbols: Symbols | None) -> Probe:
    call = Probe(target.op if type(target) is schemas.OnCopies else target, args, kwargs)
    examples = symbols.examples if symbols else {}
    return call.map(lambda x: None if isinstance(x, torch.Generator) else _at_examples(x, examples))


def _has_shapes(call: Probe) -> bool:
    try:
        with _lock:
            _run_fake(_static_mode(), *call)
    except Exception:
        return False
    return True


def _run_symbolic(
    target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], symbols: Symbols
) -> Any:
    def convert(leaf: Any) -> Any:
        return leaf.map(symbols.to_torch) if type(leaf) is Geometry else symbols.to_torch(leaf)

    before = dict(symbols.conditions)
    with symbols.asked_by_torch():
        mode = torch_private.fake_mode(symbols)
        results = _run_fake(mode, target, *map_arguments(convert, args, kwargs))
    if target in _CHOOSE_A_BACKEND:
        symbols.conditions = {
            r: c for r, c in symbols.conditions.items() if r in before or r.is_Equality
        }
    return results


def _run_fake(mode: Any, target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    def fake(leaf: Any) -> Any:
        if type(leaf) is not Geometry:
            return leaf
        meta = torch.empty_strided(leaf.shape, leaf.strides, dtype=leaf.dtype, device="meta")
        torch_private.set_view_bits(meta, leaf.conjugated, leaf.negated)
        return torch_private.make_fake(mode, meta)

    with torch_private.plain_eager(), torch_private.quiet_inference():
        args, kwargs = map_arguments(fake, args, kwargs)
        with mode, torch_private.python_shape_functions() if mode.shape_env else nullcontext():
            if argument_checks.is_doubtful(target, args, kwargs):
                raise ValueError(f"The arguments of {target} do not fit together.")
            results = SHAPE_FUNCTIONS.get(target, target)(*args, **kwargs)
        return as_nested(results, _describe)


def _describe(result: Any) -> Any:
    if not isinstance(result, torch.Tensor) or result.layout != torch.strided:
        raise NeedsData
    return Geometry.of(result)


@functools.cache
def _static_mode() -> Any:
    return torch_private.fake_mode(None)


forks.in_child(_static_mode.cache_clear)


def _mentions_symbols(nest: Any) -> bool:
    return any(
        any(map(is_symbolic, (*leaf.shape, *leaf.strides)))
        if type(leaf) is Geometry
        else is_symbolic(leaf)
        for leaf in leaves(nest)
    )


def _at_examples(leaf: Any, examples: Mapping[Any, int]) -> Any:
    if type(leaf) is Shared:
        return Shared(_at_examples(leaf.geometry, examples))
    if type(leaf) is Geometry:
        return leaf.map(lambda dim: resolve(dim, examples))
    return resolve(leaf, examples)
