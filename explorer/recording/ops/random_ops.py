"""Records random ops. Eager PyTorch runs them in the original order, so seeds agree."""

from __future__ import annotations

from typing import Any

import torch

from explorer.graph import Kind
from explorer.recording import torch_private
from explorer.recording.geometry import Geometry
from explorer.recording.host import Blank
from explorer.recording.ops import views, writes
from explorer.recording.ops.recorder import Arguments, Keywords, Recorder
from explorer.recording.shapes import schemas

aten: Any = torch.ops.aten


def record_random(recorder: Recorder, op: Any, args: Arguments, kwargs: Keywords) -> Any:
    arguments = schemas.bind(op, args, kwargs)
    written = schemas.written_arguments(op)
    if schemas.out_arguments(op) and schemas.functional_variant(op):
        return writes.record_write(recorder, op, args, kwargs)
    if written == ("self",):  # normal_ and the like overwrite the tensor without reading it
        blank = Blank(Geometry.of(args[0]))
        values = recorder.call_now(op, (blank, *args[1:]), kwargs, Kind.RANDOM)
        return writes.assign(recorder, args[0], values)
    if written:
        results, *values = recorder.call_now(schemas.OnCopies(op), args, kwargs, Kind.RANDOM)
        for name, value in zip(written, values, strict=True):
            target = arguments[name]
            torch_private.rebind_storage(target, views.resized(recorder, target, value.shape))
            writes.assign(recorder, target, value)
        return writes.returned(op, arguments, results)
    if op is aten.bernoulli.p or "_like" in op.name():
        args = (Blank(Geometry.of(args[0])), *args[1:])
    return recorder.call_now(op, args, kwargs, Kind.RANDOM)
