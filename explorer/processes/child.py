"""A child process that ends with this one, however that ends."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import weakref
from collections.abc import Sequence
from subprocess import DEVNULL, PIPE
from typing import Any

import psutil

from explorer import forks
from explorer.errors import ExplorerError
from explorer.processes.waiting import in_thread, wait

# Its input closes when we die, even of SIGKILL. Linux's own signal for that would miss a child's
# children, such as a linker, and is sent as soon as the starting thread ends.
_WATCH = ("/bin/sh", "-c", "read nothing; kill -KILL 0")

# What Windows reports in place of the signals that end a process.
_EXCEPTIONS = {0xC000001D: "SIGILL", 0xC0000094: "SIGFPE", 0xC0000409: "SIGABRT"}
_FIRST_EXCEPTION = 0x80000000

_ours: weakref.WeakSet[Any] = weakref.WeakSet()  # the processes that this one started


class ChildFailed(ExplorerError):
    """A child reported an error, or crashed. `status` is negative if a signal ended it."""

    def __init__(self, diagnostics: str, status: int = 1) -> None:
        self.diagnostics, self.status = diagnostics, status
        self.crash = signal.Signals(-status).name if status < 0 else ""
        if status >= _FIRST_EXCEPTION:
            self.crash = _EXCEPTIONS.get(status, "SIGSEGV")
        ending = f"it crashed ({self.crash})" if self.crash else f"it ended with status {status}"
        super().__init__(diagnostics.strip()[:2000] or ending)


class Child:
    """A process with a pipe each way. Leaving its `with` block kills it, and all that it started.

    Where there are process groups, it shares one with a watcher, which ends the group if we die.
    Elsewhere a worker ends as its input closes, and a compiler once it is done.
    """

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._watcher: Any = None
        if hasattr(os, "killpg"):
            self._watcher = subprocess.Popen(
                _WATCH, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, process_group=0
            )
            _ours.add(self._watcher)
            options["process_group"] = self._watcher.pid
        try:
            self.process: Any = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, **options)
        except BaseException:
            if self._watcher:
                self._watcher.communicate()
            raise
        _ours.add(self.process)

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()
        _ours.discard(self._watcher or self.process)
        watcher = self._watcher or contextlib.nullcontext()
        with contextlib.suppress(OSError), watcher, self.process:
            pass  # each closes its pipes, and is waited for

    def kill(self) -> None:
        if (self._watcher or self.process) not in _ours:  # once waited for, its number is free
            return
        with contextlib.suppress(OSError, psutil.Error):
            if self._watcher:
                os.killpg(self._watcher.pid, signal.SIGKILL)
            elif self.process.poll() is None:
                descendants = psutil.Process(self.process.pid).children(recursive=True)
                for process in (self.process, *descendants):
                    with contextlib.suppress(psutil.Error):
                        process.kill()


def run(command: Sequence[str], input: bytes, timeout: float, **options: Any) -> tuple[bytes, str]:
    """Runs a command, and returns its standard output and diagnostics. No process is left behind.

    Raises `ChildFailed`, `TimeoutError` or `Cancelled`.
    """
    child = Child(command, stderr=PIPE, **options)

    def communicate() -> tuple[bytes, bytes]:
        with child:
            return child.process.communicate(input)

    ended = in_thread(communicate, "explorer child", daemon=True)
    try:
        wait(ended, timeout)
    finally:
        child.kill()
        output, errors = ended.result()
    diagnostics = errors.decode(errors="replace")
    if child.process.returncode:
        raise ChildFailed(diagnostics, child.process.returncode)
    return output, diagnostics


def _disown_all() -> None:
    """Forgets the children after a fork, so the copy neither keeps them alive, kills them, nor
    flushes buffered input to them."""
    for process in list(_ours):
        process.stdin.raw.close()
    _ours.clear()


forks.in_child(_disown_all)
