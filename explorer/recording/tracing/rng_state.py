"""Notices when traced code seeds or rewinds a generator, and undoes a trace's own draws."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from explorer.graph import Kind, TensorType
from explorer.recording import torch_private
from explorer.recording.host import Builtin, GeneratorRef
from explorer.recording.ops.pending import IrNode, Pending
from explorer.recording.ops.recorder import Recorder
from explorer.recording.tracing.libraries import ProcessWide


def _set_state(generator: torch.Generator | None, state: torch.Tensor) -> None:
    (generator or torch.default_generator).set_state(state)


GET_STATE = Builtin(
    "explorer.generator_state", lambda g: (g or torch.default_generator).get_state()
)
SET_STATE = Builtin("explorer.set_generator_state", _set_state)

_SEED_BYTES = 8  # a generator's state begins with the seed it started from, which draws ignore


@ProcessWide
@contextlib.contextmanager
def _marked_seed() -> Iterator[None]:
    """Flips bits in the default generator's stored seed. The random numbers stay the same, but
    `manual_seed` then leaves a visible change even if it is given the seed that was set before."""
    original = torch.get_rng_state()
    marked = original.clone()
    marked[_SEED_BYTES - 1] ^= 0x55
    torch.set_rng_state(marked)
    yield
    torch.set_rng_state(original)


class _Watched:
    """One generator, and the point in the recording at which it had each state seen so far."""

    def __init__(self, generator: torch.Generator, stream: GeneratorRef | None) -> None:
        self.stream = stream
        self.first = generator.get_state()
        self.last = self.first.numpy().tobytes()
        self.places = {self.last: -1.0}


class Seeds:
    """Records a change to a generator's state between two draws, as a node that sets the state."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._watched: list[_Watched] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _marked_seed:
            self._watched.append(_Watched(torch.default_generator, None))
            try:
                yield
                self.before_draw(None)  # a seed set after the last draw matters to the caller
            finally:
                for watched in self._watched[1:]:
                    self._release(watched)

    def before_draw(self, generator: torch.Generator | None) -> GeneratorRef | None:
        with torch_private.plain_eager():
            watched = self.find(generator)
            state = (generator or torch.default_generator).get_state()
            now = state.numpy().tobytes()
        if now != watched.last and now in watched.places:
            earlier = self._node(GET_STATE, watched, (), TensorType.of(state))
            earlier.order = watched.places[now] + 0.5
            self._node(SET_STATE, watched, tuple(earlier.results()))
        elif now[:_SEED_BYTES] != watched.last[:_SEED_BYTES]:
            watched.places[now] = self._reset(watched, state).order
        return watched.stream

    def after_draw(self, generator: torch.Generator | None, draw: IrNode) -> None:
        with torch_private.plain_eager():
            watched = self.find(generator)
            watched.last = (generator or torch.default_generator).get_state().numpy().tobytes()
        watched.places.setdefault(watched.last, draw.order)

    def find(self, generator: torch.Generator | None) -> _Watched:
        """Returns the generator's record. Pass the user's own object first: ops get a temporary."""
        if generator is None or torch_private.same_generator(generator, torch.default_generator):
            return self._watched[0]
        for watched in self._watched:
            known = watched.stream.find() if watched.stream else None
            if known is not None and torch_private.same_generator(generator, known):
                return watched
        with torch_private.plain_eager():
            self._watched.append(_Watched(generator, GeneratorRef(generator)))
        return self._watched[-1]

    def _release(self, watched: _Watched) -> None:
        assert watched.stream is not None
        generator = watched.stream.find()
        if generator is None:  # the traced code made it, and would make it anew on each call
            generator = torch.Generator()
            self._reset(watched, watched.first).order = -1
        generator.set_state(watched.first)
        watched.stream.keep(generator)

    def _reset(self, watched: _Watched, state: torch.Tensor) -> IrNode:
        return self._node(SET_STATE, watched, (Pending(TensorType.of(state), data=state),))

    def _node(
        self, op: Builtin, watched: _Watched, args: tuple[Pending, ...], *types: TensorType
    ) -> IrNode:
        node = IrNode(op, (watched.stream, *args), {}, types, self._recorder.source(), Kind.RANDOM)
        self._recorder.effects.append(node)
        return node
