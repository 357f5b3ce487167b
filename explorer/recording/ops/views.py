"""Records ops that give another view of a tensor's storage."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sympy
import torch

from explorer.errors import ExplorerError
from explorer.graph import Kind, is_symbolic, map_arguments, map_leaves, resolve
from explorer.recording import torch_private
from explorer.recording.geometry import Geometry, plain_number
from explorer.recording.memo import Memo
from explorer.recording.ops.recorder import Arguments, Keywords, Recorder
from explorer.recording.ops.storage import SQUEEZES, ViewMeta
from explorer.recording.ops.tensor import storage_of
from explorer.recording.shapes import inference, schemas
from explorer.recording.shapes.symbols import Symbols

aten: Any = torch.ops.aten

_SAME_VIEW = {aten.detach.default, aten.alias.default, aten.lift_fresh.default}

# Caches the views of static geometries, since a repeated step takes the same ones.
_known: Memo[tuple[Geometry, ViewMeta]] = Memo()


def record_view(recorder: Recorder, op: Any, args: Arguments, kwargs: Keywords) -> Any:
    base, rest = args[0], args[1:] and map_leaves(plain_number, args[1:])
    parent = storage_of(base).geometry_of(base)
    key = None if kwargs or recorder.symbols else (op, parent, rest)
    if known := _known.get(key):
        return _alias(recorder, base, *known)
    if op in _SAME_VIEW:
        return _alias(recorder, base, parent, ViewMeta(parent))
    if op is aten.as_strided.default:
        return _strided_view(recorder, base, *rest)
    if op is aten._reshape_alias.default:
        op, rest = aten.view.default, rest[:1]
    if op in SQUEEZES:
        _guard_squeeze(recorder, parent, *rest)
    if recorder.symbols and op in (aten.slice.Tensor, aten.select.int):
        _guard_short_slice(recorder.symbols, parent, schemas.bind(op, (base, *rest), kwargs))
    try:
        found = inference.infer(
            op, *map_arguments(recorder.describe, (base, *rest), kwargs), recorder.symbols
        )
    except inference.NeedsData:
        recorder.call_now(op, args, kwargs, Kind.DATA_DEPENDENT)  # raises eager's error
        raise

    def placed(geometry: Geometry) -> Geometry:
        offset = parent.offset
        if geometry.dtype != parent.dtype:
            offset = offset * parent.dtype.itemsize // geometry.dtype.itemsize
        return geometry._replace(offset=offset + geometry.offset)

    if type(found) is Geometry:
        known = placed(found), ViewMeta(parent, op, rest)
        if key is not None:
            _known.keep(key, known)
        return _alias(recorder, base, *known)
    pieces = zip(
        found, _piece_views(op, parent, found, schemas.bind(op, args, kwargs)), strict=True
    )
    return [_alias(recorder, base, placed(geometry), view) for geometry, view in pieces]


def record_view_in_place(recorder: Recorder, op: Any, args: Arguments, kwargs: Keywords) -> Any:
    tensor = args[0]
    if op is aten.set_.source_Tensor:
        model = args[1]
    elif op in (aten.resize_.default, aten.resize_as_.default):
        shape = args[1] if op is aten.resize_.default else args[1].shape
        model = resized(recorder, tensor, shape, kwargs.get("memory_format"))
    elif variant := schemas.view_variant(op):
        model = record_view(recorder, variant, args, kwargs)
    else:
        raise ExplorerError(
            f"{torch_private.op_name(op)} works on raw storage, which a recorded tensor does not "
            "have. Use a view such as as_strided, or tensor.set_(other_tensor)."
        )
    torch_private.rebind_storage(tensor, model)
    return tensor


def resized(recorder: Recorder, tensor: Any, shape: Any, memory_format: Any = None) -> Any:
    """Returns the result of `resize_`: a view if the storage is big enough, or else a copy."""
    if tuple(tensor.shape) == tuple(shape) and memory_format is None:
        return tensor
    options = {"dtype": tensor.dtype, "memory_format": memory_format}
    fresh = recorder.dispatch(aten.empty.memory_format, (tuple(shape),), options)
    span = storage_of(tensor).root.span
    available = recorder.symbols.to_torch(span) if recorder.symbols else span
    available -= tensor.storage_offset()
    if fresh.numel() <= available:
        return _strided_view(recorder, tensor, tuple(shape), fresh.stride())
    if available:
        kept = _strided_view(recorder, tensor, (available,), (1,))
        _strided_view(recorder, fresh, (available,), (1,)).copy_(kept)
    return fresh


def _alias(recorder: Recorder, base: Any, geometry: Geometry, view: ViewMeta) -> Any:
    storage = storage_of(base)
    storage.add_view(geometry, view)
    storage.read(geometry)  # now, so that the op belongs to the line that took the view
    if base.is_inference() == torch.is_inference_mode_enabled():
        tensor = recorder.blank(geometry)
    else:
        with torch_private.inference_mode(base.is_inference()):
            tensor = recorder.blank(geometry)
    torch_private.share_storage(tensor, base)
    return tensor


def _strided_view(
    recorder: Recorder, base: Any, shape: Any, strides: Any, offset: Any = None
) -> Any:
    parent, storage = Geometry.of(base), storage_of(base)
    geometry = parent._replace(
        shape=shape, strides=strides, offset=parent.offset if offset is None else offset
    )
    if len(shape) != len(strides):
        raise RuntimeError("mismatch in length of strides and shape")
    sized = geometry.map(lambda dim: resolve(dim, recorder.examples))
    if min((*sized.shape, *sized.strides, sized.offset)) < 0:
        with torch_private.plain_eager():  # for eager's error
            torch.empty(0, device="cpu").as_strided(sized.shape, sized.strides, sized.offset)
    if _effective_layout(geometry) == _effective_layout(parent):
        return _alias(recorder, base, geometry, ViewMeta(parent, aten.view.default, (shape,)))
    is_outside = 0 not in shape and sized.span > resolve(storage.root.span, recorder.examples)
    if is_outside and not storage.is_slice_of_larger:
        raise RuntimeError(f"as_strided: {geometry.type} is out of bounds for its storage")
    if storage.is_slice_of_larger and (
        is_outside or offset is not None or storage.root.memory_order() is None
    ):
        raise ExplorerError(
            "as_strided was applied to an input that is a slice of a larger tensor, whose other "
            "elements are not recorded. Pass the whole tensor, or a .clone() of the slice."
        )
    return _alias(recorder, base, geometry, ViewMeta(None))


def _effective_layout(geometry: Geometry) -> tuple[Any, ...]:
    return geometry.offset, [n for n in geometry.shape if n != 1], geometry.significant_strides


def _piece_views(
    op: Any, parent: Geometry, pieces: list[Geometry], arguments: Mapping[str, Any]
) -> list[ViewMeta]:
    """Returns a `slice` or `select` for each result of `split` or `unbind`, to write each alone."""
    dim = arguments["dim"] % len(parent.shape)
    if op is aten.unbind.int:
        return [ViewMeta(parent, aten.select.int, (dim, index)) for index in range(len(pieces))]
    views, start = [], 0
    for piece in pieces:
        views.append(ViewMeta(parent, aten.slice.Tensor, (dim, start, start + piece.shape[dim])))
        start += piece.shape[dim]
    return views


def _guard_short_slice(symbols: Symbols, base: Geometry, arguments: Mapping[str, Any]) -> None:
    """Guards on `size >= 2` for `x[:2]` and the like, where PyTorch's own guard is dropped."""
    dim, rank = arguments["dim"], len(base.shape)
    size = base.shape[dim] if -rank <= dim < rank else 0
    bounds = (arguments.get("start"), arguments.get("end"))
    if is_symbolic(size) and ({2, -2} & set(bounds) or arguments.get("index") in (1, -2)):
        symbols.require(size >= 2 if resolve(size, symbols.examples) >= 2 else size < 2)


def _guard_squeeze(recorder: Recorder, base: Geometry, dims: Any = None) -> None:
    """Guards on whether each dynamic size is 1, since the rank after `squeeze` depends on that."""
    if recorder.symbols is None or not base.shape:
        return
    chosen = range(len(base.shape)) if dims is None else dims if type(dims) is tuple else [dims]
    for size in (base.shape[dim] for dim in chosen):
        if is_symbolic(size):
            is_one = resolve(size, recorder.symbols.examples) == 1
            recorder.symbols.require(sympy.Eq(size, 1) if is_one else sympy.Ne(size, 1))
