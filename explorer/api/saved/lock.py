"""The lock that serializes saves to one folder."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from pathlib import Path

import filelock

LOCK = ".explorer-lock"
_ATTEMPTS = 40


class SaveLock(filelock.FileLock):
    """A lock on a file in the folder, which is all that two savers are sure to share. The file is
    removed before the lock is released, and any waiter starts over."""

    def acquire_with_retries(self) -> None:
        """Acquires the lock. Another user's new lock file is closed to us for a moment, until its
        mode is set. One that stays closed is that of a saver that was killed in that moment."""
        path = Path(self.lock_file)
        for attempt in itertools.count(1):
            try:
                self.acquire()
                return
            except PermissionError:
                if attempt > _ATTEMPTS or not os.access(path.parent, os.W_OK):
                    raise
            time.sleep(0.05)
            if attempt == _ATTEMPTS:
                path.unlink(missing_ok=True)

    def release(self, force: bool = False) -> None:
        if self.is_locked:
            with contextlib.suppress(OSError):  # Windows removes it only once it is closed
                os.unlink(self.lock_file)
        super().release(force)


def lock_for(folder: Path) -> SaveLock:
    return SaveLock(folder / LOCK, mode=0o666)  # the next saver may be another user
