"""A folder of files that is written whole or not at all, and checked as it is read.

The folder is the user's, so it is never replaced, and nothing else in it moves. A program is
written into a draft folder inside it. One rename makes that the `_NEXT` folder, and from then on it
is the saved program: its files are moved out one by one, and are read from wherever they are.

Savers hold a lock in turn. A loader takes none, so it needs no right to write; it reads again if a
save has come in between.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from explorer import files
from explorer.api.saved import weights
from explorer.api.saved.lock import LOCK, lock_for
from explorer.errors import ExplorerError
from explorer.graph.names import unique
from explorer.runtime import stored

FORMAT, VERSION = "explorer program", 2
MANIFEST = "manifest.json"
PROGRAM, SOURCE_MAP, WEIGHTS = "program.json", "source_map.json", "weights.safetensors"
SCRIPT = "run.sh"
_DRAFT, _NEXT = ".explorer-draft", ".explorer-next"

Contents = Mapping[str, bytes | Mapping[str, torch.Tensor]]  # by name; WEIGHTS has the tensors


def as_path(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise ExplorerError(
            f"A saved program is named by its folder, not a {type(folder).__name__}."
        )
    return Path(folder).expanduser()


def write(folder: Path, facts: Mapping[str, Any], contents: Contents) -> None:
    """Replaces an earlier saved program, and keeps what the user has put beside it."""
    try:
        _write_locked(Path(os.path.realpath(folder)), facts, contents)
    except (OSError, ValueError) as error:
        raise ExplorerError(
            f"The program cannot be saved in {folder}: {getattr(error, 'strerror', error)}. Choose "
            "a folder that can be written to and has room."
        ) from None


def _write_locked(target: Path, facts: Mapping[str, Any], contents: Contents) -> None:
    """Writes while holding the folder's lock. A folder made for a failed save is removed."""
    is_new, lock = not target.exists(), lock_for(target)
    if not (is_new or target.is_dir()):
        raise NotADirectoryError(errno.ENOTDIR, "Not a directory")
    try:
        lock.acquire_with_retries()  # which makes the folder
        _replace(target, facts, contents)
        lock.release()
    except BaseException:
        lock.release()
        if is_new:
            with contextlib.suppress(OSError):
                target.rmdir()
        raise


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _replace(target: Path, facts: Mapping[str, Any], contents: Contents) -> None:
    try:
        _settle(target)  # an earlier save may have been killed
        own = _own_files(target)
        if not own and set(os.listdir(target)) - {LOCK}:
            raise ExplorerError(
                f"{target} holds files that are not a saved program. Name a new or empty folder."
            )
        draft = target / _DRAFT
        draft.mkdir()
        files.copy_permissions(target, draft)  # if we are killed, another user may have to clear it
        _fill(draft, facts, contents, own)
        draft.rename(target / _NEXT)
        _settle(target)
    except BaseException:
        with contextlib.suppress(OSError):
            _settle(target)
        raise


def _fill(draft: Path, facts: Mapping[str, Any], contents: Contents, replaced: set[str]) -> None:
    """Writes the files and their manifest, each with the permissions of the one it replaces."""
    earlier = {name: draft.parent / name for name in replaced}
    for name, data in contents.items():
        mode, start = 0o777 if name == SCRIPT else 0o666, data if isinstance(data, bytes) else b""
        files.replace(draft / name, start, mode=mode, like=earlier.get(name))
        if not isinstance(data, bytes):
            weights.write(draft / name, data)
    listed = {name: _measured(draft / name) for name in contents}
    manifest = json.dumps(
        {"format": FORMAT, "version": VERSION, **facts, "files": listed}, indent=1
    )
    files.replace(draft / MANIFEST, manifest.encode(), like=earlier.get(MANIFEST))
    _sync(draft)


def _measured(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return {"bytes": file.tell(), "sha256": digest}


def _settle(target: Path) -> None:
    """Removes any draft, and moves a published program into place. It is safe to rerun."""
    shutil.rmtree(target / _DRAFT, ignore_errors=True)
    waiting = target / _NEXT
    if new := _own_files(waiting):
        old, to_move = _own_files(target), set(os.listdir(waiting)) & new
        # The script checks nothing, so it is absent while the files are a mixture.
        if SCRIPT in old and (SCRIPT in to_move or SCRIPT not in new):
            (target / SCRIPT).unlink(missing_ok=True)
        for name in (old - new).intersection(os.listdir(target)):
            (target / name).unlink()
        for name in sorted(to_move, key=lambda name: (name == MANIFEST, name == SCRIPT)):
            if name not in old and os.path.lexists(target / name):  # the user's own
                (target / name).rename(target / unique(f"{name}.earlier", os.listdir(target)))
            (waiting / name).replace(target / name)
    if waiting.is_dir():
        waiting.rmdir()


def _own_files(folder: Path) -> set[str]:
    with contextlib.suppress(FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] == FORMAT:
            return {MANIFEST, *manifest["files"]}
    return set()


class Folder:
    """The files of one saved program, as they were at one moment."""

    def __init__(self, path: Path) -> None:
        self.path = path
        while not self._is_read_undisturbed():
            pass

    def read_all(self) -> dict[str, Any]:
        """Returns each file's bytes by its name, and for WEIGHTS its tensors."""
        return self._contents

    def _is_read_undisturbed(self) -> bool:
        progress = self._progress_of_saves()
        try:
            self.manifest = self._read_manifest()
            self._contents = {
                x: self._read(x, facts) for x, facts in self.manifest["files"].items()
            }
        except Exception:
            if self._progress_of_saves() == progress:
                raise
            return False
        return self._progress_of_saves() == progress

    def _progress_of_saves(self) -> list[Any]:
        """Returns something that changes whenever a save publishes or moves a file."""
        marks: list[Any] = []
        with contextlib.suppress(OSError):
            marks += sorted(os.listdir(self.path / _NEXT))
        with contextlib.suppress(OSError):
            status = (self.path / MANIFEST).stat()
            marks += status.st_ino, status.st_mtime_ns
        return marks

    def _read_manifest(self) -> Any:
        if not (path := self._place(MANIFEST)).is_file():
            problem = f"has no {MANIFEST}" if self.path.exists() else "does not exist"
            raise ExplorerError(f"{self.path} {problem}. Name a folder that program.save() wrote.")
        try:
            manifest = json.loads(path.read_bytes())
        except ValueError:
            raise self._damaged(MANIFEST, "is truncated or damaged") from None
        stored.require_format(manifest, FORMAT, VERSION, self.path / MANIFEST)
        return manifest

    def _read(self, name: str, facts: Mapping[str, Any]) -> Any:
        path = self._place(name)
        if path.name != name or not path.is_file():
            raise self._damaged(name, "is missing")
        found = _measured(path)
        if found["bytes"] < facts["bytes"]:
            raise self._damaged(
                name, f"is truncated: it has {found['bytes']} of {facts['bytes']} bytes"
            )
        if found["sha256"] != facts["sha256"]:
            raise self._damaged(name, "is damaged, or was edited: its checksum differs")
        return weights.read(path) if name == WEIGHTS else path.read_bytes()

    def _place(self, name: str) -> Path:
        waiting = self.path / _NEXT / name
        return waiting if waiting.is_file() else self.path / name

    def _damaged(self, name: str, problem: str) -> ExplorerError:
        return ExplorerError(f"{self.path / name} {problem}. Copy or save the program again.")
