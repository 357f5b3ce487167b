"""Runs IREE's tools as child processes, which may crash or hang without harm to the notebook."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import pickle
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from explorer import forks
from explorer.children import Child
from explorer.errors import CompileError, ExplorerError
from explorer.settings import limit

_POLL_SECONDS = 0.1
_cancel: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar(
    "cancel", default=None
)


class Cancelled(ExplorerError):
    """The compile was stopped at the user's request."""


@dataclass(frozen=True)
class Outcome:
    status: int  # negative if a signal ended the tool
    output: bytes
    diagnostics: str


class Failed(CompileError):
    """A tool reported an error, or crashed."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.crash = signal.Signals(-outcome.status).name if outcome.status < 0 else ""
        super().__init__(outcome.diagnostics.strip()[:2000] or f"it crashed ({self.crash})")


@contextlib.contextmanager
def cancellable(event: threading.Event) -> Iterator[None]:
    """Tools that this thread runs inside the block stop, with `Cancelled`, once `event` is set."""
    token = _cancel.set(event)
    try:
        yield
    finally:
        _cancel.reset(token)


@functools.cache
def tool(name: str) -> str:
    """The binary itself: the command on PATH is a Python wrapper that is slow to start."""
    from iree.compiler.tools import binaries

    return binaries.find_tool(name)


def _feed(child: Child, text: str) -> None:
    """From a thread, since a tool that hangs before it has read everything would block us."""
    stream, child.process.stdin = child.stdin, None
    assert stream is not None

    def write() -> None:
        with contextlib.suppress(OSError), stream:
            stream.write(text.encode())

    threading.Thread(target=write, daemon=True).start()


def run(command: Sequence[str], text: str = "") -> Outcome:
    """Feeds `text` to the command. Whatever happens, no process is left behind."""
    with _start(command, subprocess.PIPE) as child:
        _feed(child, text)
        keep_waiting = _patience()
        while True:
            keep_waiting()
            with contextlib.suppress(subprocess.TimeoutExpired):
                output, errors = child.communicate(timeout=_POLL_SECONDS)
                return Outcome(child.returncode, output, errors.decode(errors="replace"))


def output_of(command: Sequence[str], text: str = "") -> bytes:
    """What the command prints. Raises `Failed`."""
    outcome = run(command, text)
    if outcome.status:
        raise Failed(outcome)
    return outcome.output


class Server:
    """A child that answers pickled requests, one at a time. It is started when it is needed, and
    again after a crash."""

    def __init__(self, command: Sequence[str], most_requests: int = 1000) -> None:
        """What the child keeps in memory is freed after `most_requests`."""
        self.command, self._most_requests = command, most_requests
        self._child: Any = None
        self._served = 0
        self._lock = forks.released_in_child(threading.Lock())

    def ask(self, request: object) -> Any:
        """Raises `Failed` if the child dies."""
        with self._lock:
            if self._child is None or self._child.poll() is not None:
                self._stop()
                self._child, self._served = _start(self.command, subprocess.DEVNULL), 0
            child, served, self._served = self._child, self._served, self._most_requests
            try:
                pickle.dump(request, child.stdin)
                child.stdin.flush()
                keep_waiting = _patience()
                while not select.select([child.stdout], [], [], _POLL_SECONDS)[0]:
                    keep_waiting()
                reply = pickle.load(child.stdout)
                self._served = served + 1
                return reply
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                raise Failed(Outcome(child.wait() or 1, b"", "")) from None
            finally:
                if self._served >= self._most_requests:  # as it is after any interruption
                    self._stop()

    def _stop(self) -> None:
        if self._child is not None:
            with contextlib.suppress(OSError), self._child:
                pass
        self._child = None


def _start(command: Sequence[str], stderr: int) -> Child:
    try:
        return Child(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env={**os.environ, "LLVM_DISABLE_SYMBOLIZATION": "1"},
        )
    except OSError as error:
        raise CompileError(
            f"The compiler could not be started: {error}. Reinstall iree-base-compiler."
        ) from None


def _patience() -> Callable[[], None]:
    """A function that raises once the work is cancelled or has run out of time."""
    seconds = limit("EXPLORER_COMPILE_SECONDS")
    deadline = time.monotonic() + seconds

    def keep_waiting() -> None:
        if (event := _cancel.get()) and event.is_set():
            raise Cancelled("The compile was cancelled.")
        if time.monotonic() >= deadline:
            raise CompileError(
                f"The compiler did not finish in {seconds:g} s. Try optimize=False or a smaller "
                "model, or raise EXPLORER_COMPILE_SECONDS."
            )

    return keep_waiting
