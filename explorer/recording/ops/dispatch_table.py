"""Chooses, once for each op, the way in which it is recorded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from explorer.graph import leaves, map_arguments
from explorer.recording import torch_private
from explorer.recording.ops import random_ops, rewrites, views, writes
from explorer.recording.shapes import dense, inference, schemas
from explorer.recording.shapes.schemas import Role

if TYPE_CHECKING:
    from explorer.recording.ops.recorder import Arguments, Keywords, Recorder

_Way = Callable[["Recorder", Any, tuple[Any, ...], Mapping[str, Any]], Any]


@functools.cache
def way_to_record(op: Any) -> _Way:
    if kind := dense.kind_made_by(op):
        raise dense.not_dense(kind)
    if rewrite := rewrites.REWRITES.get(op):
        if schemas.may_draw(op):
            return functools.partial(_rewritten_draw, rewrite)
        return lambda recorder, op, args, kwargs: rewrite(recorder, *args, **kwargs)
    role = schemas.role(op)
    usual = _BY_ROLE[role]
    twin = schemas.in_place_twin(op) if role is Role.WRITE else None
    if twin and way_to_record(twin) is _BY_ROLE[Role.PURE]:
        usual = functools.partial(writes.record_in_place, twin)
    if role in (Role.COMPOSITE, Role.FOREACH) or not schemas.may_draw(op):
        return usual

    def perhaps_a_draw(recorder: Recorder, *call: Any) -> Any:
        return (random_ops.record_draw if schemas.is_random(*call) else usual)(recorder, *call)

    return perhaps_a_draw


def unfold(recorder: Recorder, op: Any, args: Arguments, kwargs: Keywords) -> Any:
    dense.require_dense_layout(kwargs.get("layout"))
    for tensor in filter(torch.is_tensor, leaves(args)):
        dense.require_dense(tensor)
    return torch_private.run_composite(op, *args, **kwargs)


def _rewritten_draw(
    rewrite: Any, recorder: Recorder, op: Any, args: Arguments, kwargs: Keywords
) -> Any:
    if recorder.is_users:  # its recipe may take more than it does
        described = map_arguments(recorder.describe, args, kwargs)
        inference.confirm_call(op, *described, (), recorder.symbols)
    return rewrite(recorder, *args, **kwargs)


def _as_loop(recorder: Recorder, op: Any, args: Arguments, kwargs: Keywords) -> Any:
    return torch_private.run_foreach_as_loop(op, *args, **kwargs)


_BY_ROLE: dict[Role, _Way] = {
    Role.COMPOSITE: unfold,
    Role.FOREACH: _as_loop,
    Role.PURE: lambda recorder, op, args, kwargs: recorder.call(op, args, kwargs),
    Role.VIEW: views.record_view,
    Role.VIEW_IN_PLACE: views.record_view_in_place,
    Role.WRITE: writes.record_write,
    Role.READ: lambda recorder, *call: recorder.ask(*call),
}
