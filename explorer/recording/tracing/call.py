"""One call of a model under a tracer: its result, and what it leaves behind."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from explorer.recording.geometry import SYMBOLIC_NUMBERS, plain_number
from explorer.recording.ops.pending import IrNode, Pending
from explorer.recording.ops.recorder import Capturing
from explorer.recording.ops.tensor import storage_of
from explorer.recording.state import Snapshot, StateChange
from explorer.recording.structure import flatten, is_plain_data
from explorer.recording.tracing import adam, libraries
from explorer.recording.tracing.interception import Interception
from explorer.recording.tracing.stand_ins import StandIns
from explorer.recording.tracing.tracer import TracedInput, Tracer
from explorer.recording.tracing.updates import Updates, argument_objects


class _Active(threading.local):
    tracer: Tracer | None = None


_thread = _Active()


def active_tracer() -> Tracer | None:
    return _thread.tracer


_adam_patched = libraries.ProcessWide(lambda: adam.patched(active_tracer))


def split(arguments: Mapping[str, Any], positional: int) -> tuple[list[Any], dict[str, Any]]:
    items = list(arguments.items())
    return [x for _, x in items[:positional]], dict(items[positional:])


@contextlib.contextmanager
def tracing(tracer: Tracer) -> Iterator[None]:
    libraries.keep_attention_masks()
    _thread.tracer = tracer
    has_grad, dtype = torch.is_grad_enabled(), torch.get_default_dtype()
    try:
        with (
            libraries.compile_disabled,
            libraries.encoders_patched,
            _adam_patched,
            tracer.seeds.watching(),
            Capturing(tracer),
            Interception(tracer),
        ):
            yield
    finally:
        _thread.tracer = None
        torch.set_grad_enabled(has_grad)
        if torch.get_default_dtype() != dtype:
            torch.set_default_dtype(dtype)
        torch.clear_autocast_cache()  # it would hand this trace's casts to later code


@dataclass(frozen=True)
class TracedCall:
    result: Any  # a structure whose slots index `returned`
    returned: list[Any]  # values, and expressions in symbolic sizes
    # The dim order of each returned tensor that is not contiguous.
    orders: dict[int, tuple[int, ...]]
    updates: Updates | None
    effects: list[IrNode]
    changes: list[StateChange]  # to the model's Python state
    written: dict[TracedInput, Pending]  # the final value of each input that was written in place

    @classmethod
    def of(cls, tracer: Tracer, stand_ins: StandIns, state: Snapshot, result: Any) -> TracedCall:
        stand_ins.take_gradients()
        writes, changes = stand_ins.writes(), state.changes()
        changed = {id(x[0]) for x in writes} | {id(change.place.owner) for change in changes}
        found: list[Any] = []
        structure = flatten(result, _is_result, found, lambda thing: id(thing) in changed)
        has_updates = writes or any(map(stand_ins.is_written_argument, found))
        updates = _updates(stand_ins, state, (result, writes), found) if has_updates else None
        with tracer.recording():
            returned = [
                tracer.value(tracer.own(x)) if isinstance(x, torch.Tensor) else plain_number(x)
                for x in found
            ]
            orders = {n: tracer.order_of(x) for n, x in enumerate(found) if torch.is_tensor(x)}
            written = {x: _final_value(tracer, x) for x in list(tracer.inputs.values())}
        written = {found: value for found, value in written.items() if value is not found.value}
        permuted = {n: order for n, order in orders.items() if order}
        return cls(structure, returned, permuted, updates, tracer.effects, changes, written)


def _updates(
    stand_ins: StandIns, state: Snapshot, effect: tuple[Any, list[Any]], returned: list[Any]
) -> Updates:
    """Adds the tensors that are stored in the arguments to `returned`."""
    paths = {id(thing): path for path, thing in reversed(stand_ins.objects.items())}
    found: list[Any] = []
    structure = flatten(
        effect,
        lambda x: id(x) in paths or _is_result(x),
        found,
        opens=lambda x: is_plain_data(x) and x not in state,  # each caller gets its own
    )
    positions = {id(x): position for position, x in enumerate(returned)}
    for x in found:
        if id(x) not in paths and id(x) not in positions:
            positions[id(x)] = len(returned)
            returned.append(x)
    stored = argument_objects(stand_ins.by_name)
    return Updates(
        structure,
        tuple(paths[id(x)] if id(x) in paths else positions[id(x)] for x in found),
        tuple(dict.fromkeys(paths[id(thing)] for thing, _, _ in effect[1])),
        {positions[id(x)]: path for path, x in stored.items() if id(x) in positions},
    )


def _final_value(tracer: Tracer, found: TracedInput) -> Pending:
    """Returns an input's last value. Assignment to `.data` may have given it another storage."""
    moved = [x for x in found.stand_ins if storage_of(x) is not found.storage]
    return tracer.value(moved[-1]) if moved else found.storage.value


def _is_result(thing: object) -> bool:
    return isinstance(thing, (torch.Tensor, *SYMBOLIC_NUMBERS))
