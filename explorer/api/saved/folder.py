"""A folder of files that is written whole or not at all, and checked as it is read.

The folder is the user's, so it is never replaced, and nothing else in it moves. A program is
written into a draft folder inside it. One rename makes that the `_NEXT` folder, and from then on it
is the saved program: its files are moved out one by one, and are read from wherever they are.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from explorer import files
from explorer.compiler import cache
from explorer.errors import ExplorerError
from explorer.graph.names import unique
from explorer.runtime import stored

FORMAT, VERSION = "explorer program", 2
MANIFEST = "manifest.json"
PROGRAM, SOURCE_MAP, WEIGHTS = "program.json", "source_map.json", "weights.safetensors"
SCRIPT = "run.sh"
_DRAFT, _NEXT = ".explorer-draft", ".explorer-next"


def as_path(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise ExplorerError(
            f"A saved program is named by its folder, not a {type(folder).__name__}."
        )
    return Path(folder).expanduser()


def write(folder: Path, facts: Mapping[str, Any], contents: Mapping[str, bytes]) -> None:
    """Replaces an earlier saved program, and keeps what the user has put beside it."""
    listed = {name: {"bytes": len(x), "sha256": stored.digest(x)} for name, x in contents.items()}
    manifest = {"format": FORMAT, "version": VERSION, **facts, "files": listed}
    try:
        everything = {**contents, MANIFEST: json.dumps(manifest, indent=1).encode()}
        _write_alone(Path(os.path.realpath(folder)), everything)
    except (OSError, ValueError) as error:
        raise ExplorerError(
            f"The program cannot be saved in {folder}: {getattr(error, 'strerror', error)}. Choose "
            "a folder that can be written to and has room."
        ) from None


def _write_alone(target: Path, contents: Mapping[str, bytes]) -> None:
    """With no other save at work in the folder. A new one goes again if it stays empty."""
    is_new = not target.exists()
    try:
        if is_new:
            target.mkdir(parents=True, exist_ok=True)
        with _locked(target):
            _replace(target, contents)
    except BaseException:
        if is_new:
            with contextlib.suppress(OSError):
                target.rmdir()
        raise


@contextlib.contextmanager
def _locked(target: Path) -> Iterator[None]:
    """The lock is kept with the cache, since nothing but the program may appear in the folder."""
    lock = filelock.FileLock(cache.folder() / "locks" / cache.key_for(ascii(target)))
    try:
        with contextlib.suppress(OSError, NotImplementedError):  # a read-only or network folder
            cache.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            lock.acquire()
        yield
    finally:
        lock.release(force=True)


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _replace(target: Path, contents: Mapping[str, bytes]) -> None:
    try:
        _settle(target)  # an earlier save may have been killed
        own = _own_files(target)
        if not own and any(target.iterdir()):
            raise ExplorerError(
                f"{target} holds files that are not a saved program. Name a new or empty folder."
            )
        draft = target / _DRAFT
        draft.mkdir()
        for name, data in contents.items():
            like = target / name if name in own else None
            files.replace(draft / name, data, mode=0o777 if name == SCRIPT else 0o666, like=like)
        _sync(draft)
        draft.rename(target / _NEXT)
        _settle(target)
    except BaseException:
        with contextlib.suppress(OSError):
            _settle(target)
        raise


def _settle(target: Path) -> None:
    """Drops a draft, and moves the next program into place. It can be cut short and begun again."""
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
    """A saved program's files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not self._place(MANIFEST).is_file():
            problem = f"has no {MANIFEST}" if path.exists() else "does not exist"
            raise ExplorerError(f"{path} {problem}. Name a folder that program.save() wrote.")
        try:
            self.manifest = json.loads(self._place(MANIFEST).read_bytes())
        except ValueError:
            raise self._damaged(MANIFEST, "is truncated or damaged") from None
        stored.require_format(self.manifest, FORMAT, VERSION, path / MANIFEST)

    def read_all(self) -> dict[str, bytes]:
        return {name: self._read(name, **facts) for name, facts in self.manifest["files"].items()}

    def _read(self, name: str, **facts: Any) -> bytes:
        path = self._place(name)
        if path.name != name or not path.is_file():
            raise self._damaged(name, "is missing")
        data = path.read_bytes()
        if len(data) < facts["bytes"]:
            raise self._damaged(name, f"is truncated: it has {len(data)} of {facts['bytes']} bytes")
        if stored.digest(data) != facts["sha256"]:
            raise self._damaged(name, "is damaged, or was edited: its checksum differs")
        return data

    def _place(self, name: str) -> Path:
        waiting = self.path / _NEXT / name
        return waiting if waiting.is_file() else self.path / name

    def _damaged(self, name: str, problem: str) -> ExplorerError:
        return ExplorerError(f"{self.path / name} {problem}. Copy or save the program again.")
