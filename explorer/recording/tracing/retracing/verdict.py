"""Decides how many calls a graph is valid for, and explains it if that is not all of them."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from explorer.graph.names import few
from explorer.recording.state import accessors
from explorer.recording.tracing.retracing import python_rng
from explorer.recording.tracing.retracing.retracer import Differs, Retracer

_CALLS_TO_SETTLE = 3  # retraces in which the state must reach a fixed point
_WRITTEN_ARRAY = (
    "a call writes to the NumPy array {path}, whose memory a tensor shares. Keep that state in a "
    "tensor alone"
)


class Verdict(NamedTuple):
    """Why a graph serves only one call, or none. An empty string means no such limit."""

    single_use: str = ""
    refusal: str = ""


def judge(calls: Retracer, iterators_read: Sequence[str]) -> Verdict:
    changes, arguments = calls.first.changes, set(map(id, calls.stand_ins.models.values()))
    streams = [
        x.path
        for x in changes
        if x.place.accessor in accessors.STREAMS and (not x.is_of_rng or id(x.old) in arguments)
    ]
    for path in (*iterators_read, *streams):
        return Verdict(refusal=_why_streamed(path))
    for path in calls.arrays_behind_tensors():
        return Verdict(refusal=_WRITTEN_ARRAY.format(path=path))
    generators = [change for change in changes if change.is_of_rng]
    names = python_rng.names_in_code(calls.state)
    names &= python_rng.FRESH_GENERATORS | python_rng.CLOCKS
    if not (generators or names or calls.may_differ()):
        return Verdict()
    is_random = generators or names & python_rng.FRESH_GENERATORS
    extremes = python_rng.extremes([x.old for x in generators]) if is_random else iter(())
    try:
        with _muted():
            _run_to_fixed_point(calls, extremes)
    except Differs as difference:
        if generators or (names and not difference.paths):
            sources = [change.path for change in generators] or sorted(names)
            return Verdict(refusal=_why_random(sources, difference.paths))
        # A new optimizer's state may show only in the weights that it leads to.
        created = (x.path for x in changes if x.path.endswith(".state"))
        return Verdict(single_use=_why_stateful([*dict.fromkeys([*difference.paths, *created])]))
    return Verdict()


def _run_to_fixed_point(calls: Retracer, other_draws: Iterator[None]) -> None:
    """Retraces until the model's state reaches a fixed point. Raises `Differs` otherwise."""
    calls.start()
    for _ in range(_CALLS_TO_SETTLE):
        calls.trace_next_call()
        if not calls.unsettled:
            break
    for _ in other_draws:
        calls.trace_next_call()
    with contextlib.ExitStack() as stack:
        for _ in range(_CALLS_TO_SETTLE):
            if calls.unsettled:
                stack.enter_context(calls.with_unknowns())
                calls.trace_next_call()
    if calls.unsettled:
        raise Differs(change.path for change in calls.unsettled)


def _why_stateful(paths: Sequence[str]) -> str:
    if not paths:
        return "a second call computes something else, from state that a trace cannot see"
    if any(path.endswith(".state") for path in paths):
        remedy = "An optimizer that has no state yet must take one eager step before tracing"
    elif any(path.endswith(".grad") for path in paths):
        remedy = "Clear the gradients in the traced function, or start them as zeros"
    else:
        remedy = (
            "Keep such state in tensors of fixed shape from the start, which Python never reads"
        )
    return (
        f"a call changes {few(paths)}, which the next call depends on. {remedy}. Or run the "
        "loop on the lazy device"
    )


def _why_random(sources: Sequence[str], paths: Sequence[str]) -> str:
    also = f" or on changes to {few(paths)}" if paths else ""
    return (
        f"what it computes depends on numbers from {few(sources)}{also}, and a graph would "
        "repeat those of the trace. Draw them with torch.rand and use them as tensors, or pass "
        "them in as arguments"
    )


def _why_streamed(path: str) -> str:
    return (
        f"each call takes the next item from {path}. Take it outside the traced function and pass "
        "it in, or draw it with torch.rand"
    )


class _Muted:
    def __init__(self, stream: Any) -> None:
        self._stream, self.thread = stream, threading.current_thread()

    def write(self, text: str) -> int:
        return len(text) if threading.current_thread() is self.thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """Mutes this thread: the user asked for one call, and expects the output of one."""
    muted: Any = _Muted(sys.stdout)
    try:
        with contextlib.redirect_stdout(muted):
            yield
    finally:
        muted.thread = None  # another thread that does the same may put it back
