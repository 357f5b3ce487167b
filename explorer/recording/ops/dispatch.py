"""Chooses, once for each op, the handler that records it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from explorer.graph import leaves, map_arguments
from explorer.recording import torch_private
from explorer.recording.ops import random_ops, rewrites, views, writes
from explorer.recording.ops.recorder import PLAIN_CONSTANTS, Arguments, Keywords, Recorder
from explorer.recording.ops.tensor import LazyTensor
from explorer.recording.shapes import dense, inference, schemas
from explorer.recording.shapes.schemas import Role

Handler = Callable[[Recorder, Any, Arguments, Keywords], Any]


def record_op(recorder: Recorder, op: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Records one op. It must be called inside `recorder.recording()`."""
    handler = _handler(op)
    if handler is not _decompose and (
        _has_foreign(recorder, args) or (kwargs and _has_foreign(recorder, kwargs.values()))
    ):
        args, kwargs = map_arguments(recorder.own, args, kwargs)
    return handler(recorder, op, args, kwargs)


@functools.cache
def _handler(op: Any) -> Handler:
    if kind := dense.kind_made_by(op):
        raise dense.not_dense(kind)
    if op in rewrites.REWRITES:
        return _rewrite
    role = schemas.role(op)
    usual = _BY_ROLE[role]
    variant = schemas.in_place_functional_variant(op) if role is Role.WRITE else None
    if variant and _handler(variant) is _BY_ROLE[Role.PURE]:
        usual = functools.partial(writes.record_in_place, variant)
    if role in (Role.COMPOSITE, Role.FOREACH) or not schemas.may_use_rng(op):
        return usual

    def perhaps_random(recorder: Recorder, *call: Any) -> Any:
        return (random_ops.record_random if schemas.is_random(*call) else usual)(recorder, *call)

    return perhaps_random


def _decompose(recorder: Recorder, op: Any, args: Arguments, kwargs: Keywords) -> Any:
    dense.require_dense_layout(kwargs.get("layout"))
    for tensor in filter(torch.is_tensor, leaves(args)):
        dense.require_dense(tensor)
    return torch_private.run_composite(op, *args, **kwargs)


def _rewrite(recorder: Recorder, op: Any, args: Arguments, kwargs: Keywords) -> Any:
    if schemas.may_use_rng(op) and recorder.is_users:  # the rewrite may accept more than the op
        described = map_arguments(recorder.describe, args, kwargs)
        inference.confirm_call(op, *described, (), recorder.symbols)
    return rewrites.REWRITES[op](recorder, *args, **kwargs)


def _as_loop(recorder: Recorder, op: Any, args: Arguments, kwargs: Keywords) -> Any:
    return torch_private.run_foreach_as_loop(op, *args, **kwargs)


_BY_ROLE: dict[Role, Handler] = {
    Role.COMPOSITE: _decompose,
    Role.FOREACH: _as_loop,
    Role.PURE: Recorder.call,
    Role.VIEW: views.record_view,
    Role.VIEW_IN_PLACE: views.record_view_in_place,
    Role.WRITE: writes.record_write,
    Role.READ: lambda recorder, *call: recorder.ask(*call),
}


def _has_foreign(recorder: Recorder, arguments: Iterable[Any]) -> bool:
    """Whether any argument is a tensor that the recorder does not own."""
    for x in arguments:
        kind = type(x)
        if kind is LazyTensor:
            if x.untyped_storage().recorded.recorder is not recorder:
                return True
        elif kind is list or kind is tuple:
            if x and type(x[0]) is not int and _has_foreign(recorder, x):
                return True
        elif kind not in PLAIN_CONSTANTS and isinstance(x, torch.Tensor):
            return True
    return False
