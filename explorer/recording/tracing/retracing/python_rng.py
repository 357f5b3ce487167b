"""Numbers that Python code gets from outside PyTorch: `random`, NumPy and clocks."""

from __future__ import annotations

import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy

from explorer.recording.state import Snapshot, accessors

_DRAWS_VARIED = 4
_DRAWS_SEARCHED = 2**16
# Code that names one of these may get new numbers each time, from no state that we could watch.
FRESH_GENERATORS = {"default_rng", "RandomState", "Random", "SystemRandom", "urandom", "secrets"}
CLOCKS = {"time", "time_ns", "perf_counter", "monotonic", "now", "uuid4"}


def names_in_code(state: Snapshot) -> set[str]:
    """Returns the names used in the user's own functions, except in constructors."""
    return {
        name
        for function in state.objects(types.FunctionType)
        if accessors.READ_GLOBALS in state.contents(function) and function.__name__ != "__init__"
        for code in accessors.code_within(function.__code__)
        for name in code.co_names
    }


def extremes(generators: Sequence[Any]) -> Iterator[None]:
    """Sets the generators up for one call after another, to reveal rarely taken branches: each of a
    call's first few draws is tiny in one call and huge in another."""
    for place in range(_DRAWS_VARIED):
        for choose in (numpy.argmin, numpy.argmax):
            for generator in generators:
                with Snapshot({"": generator}).restoring():
                    skipped = choose(_draw(generator, _DRAWS_SEARCHED)[place:])
                _draw(generator, int(skipped))
            yield


def _draw(generator: Any, count: int) -> Any:
    if hasattr(generator, "standard_normal"):  # NumPy's
        return generator.random(count)
    return [generator.random() for _ in range(count)]
