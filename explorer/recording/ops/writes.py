"""Records in-place and `out=` ops as a pure op and a write of its result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from explorer.errors import ExplorerError
from explorer.graph import leaves, map_arguments
from explorer.recording import torch_private
from explorer.recording.geometry import Geometry
from explorer.recording.ops import views
from explorer.recording.ops.recorder import Arguments, Keywords, Recorder
from explorer.recording.ops.tensor import LazyTensor, storage_of
from explorer.recording.shapes import inference, schemas
from explorer.recording.shapes.eager_probe import Shared

aten: Any = torch.ops.aten


def record_in_place(
    variant: Any, recorder: Recorder, op: Any, args: Arguments, kwargs: Keywords
) -> Any:
    """Records the in-place `op` as its pure `variant` and a write. This is the fast path."""
    _check_overlap(recorder, op, args, kwargs, args[:1])
    value = recorder.call(variant, args, kwargs, writer=op)
    if value is not args[0]:
        _check_fits(args[0], value)
        assign(recorder, args[0], value)
    return args[0]


def record_write(recorder: Recorder, op: Any, args: Arguments, kwargs: Keywords) -> Any:
    arguments = schemas.bind(op, args, kwargs)
    written = [arguments[name] for name in schemas.written_arguments(op)]
    targets = [tensor for tensor in leaves(written) if tensor is not None]
    variant = schemas.functional_variant(op)
    if variant is None and op.namespace != "aten":
        _require_unshared(recorder, op, (args, *kwargs.values()), targets)
    _check_overlap(recorder, op, args, kwargs, targets)
    if variant is None:
        results, *values = recorder.call(schemas.OnCopies(op), args, kwargs)
    else:
        options = schemas.without_outs(op, kwargs)
        if schemas.out_arguments(op) and schemas.is_factory(variant):
            options.setdefault("dtype", targets[0].dtype)
        results, values = None, list(leaves(recorder.dispatch(variant, args, options)))
        if recorder.is_users:
            described = map_arguments(recorder.describe, args, kwargs)
            computed = list(map(recorder.describe, values))
            inference.confirm_write(op, *described, computed, recorder.symbols)
    for target, value in zip(targets, values, strict=True):
        if schemas.out_arguments(op):
            torch_private.rebind_storage(target, views.resized(recorder, target, value.shape))
        _check_fits(target, value)
        assign(recorder, target, value)
    return returned(op, arguments, results)


def returned(op: Any, arguments: Mapping[str, Any], results: Any) -> Any:
    """Returns the mutating op's result: its own argument, wherever the schema aliases one."""
    formal = torch_private.schema(op)
    by_alias = {
        frozenset(a.alias_info.before_set): arguments[a.name]
        for a in formal.arguments
        if a.alias_info
    }
    computed = results if len(formal.returns) > 1 else (results,)
    found = tuple(
        by_alias[frozenset(result.alias_info.before_set)] if result.alias_info else computed[i]
        for i, result in enumerate(formal.returns)
    )
    return found[0] if len(found) == 1 else found or None


def copy(recorder: Recorder, target: Any, source: Any) -> Any:
    """Records the user's own `copy_`: `assign` with an overlap check."""
    _check_overlap(recorder, aten.copy_.default, (target, source), {}, [target])
    storage, given = storage_of(target), recorder.value(source)
    before = storage.value
    assign(recorder, target, source)
    if storage.value.node and storage.value not in (before, given):
        recorder.recorded(storage.value.node, target)
    return target


def assign(recorder: Recorder, target: Any, source: Any) -> Any:
    """Writes `source` to `target`, with a cast and a broadcast as `copy_` does."""
    storage = storage_of(target)
    geometry, value = storage.geometry_of(target), recorder.value(source)
    if geometry.overlaps_itself:
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location. Please clone() the tensor before performing the operation."
        )
    if value.type.dtype != geometry.dtype:
        value = recorder.emit(aten._to_copy.default, value, dtype=geometry.dtype)
    if value.type.shape != geometry.shape:
        value = recorder.emit(aten.expand.default, value, geometry.shape)
    if 0 not in geometry.shape:
        storage.write(geometry, value)
    return target


def _check_overlap(
    recorder: Recorder, op: Any, args: Arguments, kwargs: Keywords, targets: Sequence[Any]
) -> None:
    """Raises as eager does if an input overlaps a tensor that the op writes to."""
    tensors = [x for x in leaves((args, *kwargs.values())) if type(x) is LazyTensor]
    if len(tensors) < 2 or not recorder.is_users:
        return
    memories = [recorder.memory_of(x)[0] for x in tensors]
    for written, _ in map(recorder.memory_of, targets):
        if memories.count(written) > 1:
            described = map_arguments(partial(_describe, recorder, written), args, kwargs)
            inference.confirm_overlap(op, *described, recorder.symbols)


def _require_unshared(recorder: Recorder, op: Any, arguments: Any, targets: Sequence[Any]) -> None:
    """Rejects aliased arguments. A custom op writes to copies, so aliases would miss its writes."""
    memories = [recorder.memory_of(x)[0] for x in leaves(arguments) if type(x) is LazyTensor]
    if any(memories.count(recorder.memory_of(x)[0]) > 1 for x in targets):
        raise ExplorerError(
            f"{torch_private.op_name(op)} writes to a tensor that shares memory with another of "
            "its arguments. Pass a .clone() of one of them."
        )


def _describe(recorder: Recorder, written: object, leaf: Any) -> Any:
    memory, start = recorder.memory_of(leaf) if type(leaf) is LazyTensor else (None, 0)
    if memory != written:
        return recorder.describe(leaf)
    geometry = Geometry.of(leaf)
    return Shared(geometry._replace(offset=start + geometry.offset))


def _check_fits(target: Any, value: Any) -> None:
    if value.dtype != target.dtype and not torch.can_cast(value.dtype, target.dtype):
        raise RuntimeError(
            f"result type {value.dtype} can't be cast to the desired output type {target.dtype}"
        )
    if value.shape != target.shape:
        raise RuntimeError(
            f"output with shape {list(target.shape)} doesn't match the broadcast shape "
            f"{list(value.shape)}"
        )
