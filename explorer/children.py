"""Child processes that end with this one, however it ends."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
import threading
import weakref
from collections.abc import Sequence
from typing import Any

# Its input closes when we die, even of SIGKILL. Linux's own signal for that would miss a child's
# children, such as a linker, and is sent as soon as the starting thread ends.
_WATCH = ("/bin/sh", "-c", "read nothing; kill -KILL 0")

_watchers: weakref.WeakSet[subprocess.Popen[bytes]] = weakref.WeakSet()


class Child:
    """A `Popen` that shares a process group with all that it starts, and with a watcher that ends
    the group.

    Use it in a `with` block, which kills whatever is left.
    """

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        quiet = subprocess.DEVNULL
        self._watcher = subprocess.Popen(
            _WATCH, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
        )
        _watchers.add(self._watcher)
        try:
            self.process = subprocess.Popen(command, process_group=self._watcher.pid, **options)
        except BaseException:
            self._watcher.communicate()
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self.process, name)

    def __enter__(self) -> Child:
        return self

    def kill(self) -> None:
        if self._watcher in _watchers:  # until it is waited for, its number is no one else's
            with contextlib.suppress(OSError):
                os.killpg(self._watcher.pid, signal.SIGKILL)

    def __exit__(self, *error: Any) -> None:
        self.kill()
        _watchers.discard(self._watcher)
        with contextlib.suppress(BrokenPipeError), self._watcher:
            self.process.__exit__(*error)


def end_with_parent() -> None:
    """For a worker of `multiprocessing`, which would wait for its next task for ever."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()


def _disown_all() -> None:
    """A forked process must neither keep its parent's children alive nor kill them."""
    for watcher in list(_watchers):
        assert watcher.stdin is not None
        watcher.stdin.close()
    _watchers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
