"""The lock by which the savers of one folder take turns."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import filelock

LOCK = ".explorer-lock"


class SaveLock(filelock.FileLock):
    """Its file is in the folder, which is all that two savers are sure to share. The file is
    removed before the lock is released, and whoever was waiting on it starts over."""

    def release(self, force: bool = False) -> None:
        if self.is_locked:
            with contextlib.suppress(OSError):  # Windows removes it only once it is closed
                os.unlink(self.lock_file)
        super().release(force)


def lock_for(folder: Path) -> SaveLock:
    return SaveLock(folder / LOCK, mode=0o666)  # the next saver may be another user
