"""A folder of files that is written whole or not at all, and checked as it is read."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from explorer.errors import ExplorerError
from explorer.runtime import stored

FORMAT, VERSION = "explorer program", 1
MANIFEST = "manifest.json"
PROGRAM, SOURCE_MAP, WEIGHTS = "program.json", "source_map.json", "weights.safetensors"


def as_path(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise ExplorerError(
            f"A saved program is named by its folder, not a {type(folder).__name__}."
        )
    return Path(folder).expanduser()


def write(folder: Path, facts: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
    """Replaces an earlier saved program, and keeps what the user has put beside it."""
    listed = {name: {"bytes": len(x), "sha256": stored.digest(x)} for name, x in files.items()}
    manifest = {"format": FORMAT, "version": VERSION, **facts, "files": listed}
    target = folder.resolve()
    draft = target.parent / f".{target.name}.{secrets.token_hex(4)}.draft"
    try:
        replaced = _replaceable_files(target)
        draft.mkdir(parents=True)
        for name, data in {**files, MANIFEST: json.dumps(manifest, indent=1).encode()}.items():
            _write_through(draft / name, data)
        _swap(draft, target, replaced)
    except OSError as error:
        raise ExplorerError(
            f"The program cannot be saved in {folder}: {error.strerror or error}. Choose a folder "
            "that can be written to and has room."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _replaceable_files(target: Path) -> set[str]:
    if target == Path.cwd():
        raise ExplorerError("A program cannot replace the working directory. Name a new folder.")
    if not target.exists() or not any(target.iterdir()):
        return set()
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((target / MANIFEST).read_bytes())
        if manifest["format"] == FORMAT:
            return {MANIFEST, *manifest["files"]}
    raise ExplorerError(
        f"{target} holds files that are not a saved program. Name a new or empty folder."
    )


def _write_through(path: Path, data: bytes) -> None:
    mode = 0o777 if path.suffix == ".sh" else 0o666
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _swap(draft: Path, target: Path, replaced: set[str]) -> None:
    """The earlier program is deleted only once the new one is in its place."""
    if not replaced:
        draft.replace(target)
        return
    earlier = draft.with_suffix(".earlier")
    try:
        target.rename(earlier)
        draft.rename(target)
    finally:
        if not target.exists():
            earlier.rename(target)
    for path in list(earlier.iterdir()):
        if path.name in replaced:
            path.unlink()
        else:
            kept = target / path.name
            path.rename(kept.with_name(f"{path.name}.earlier") if kept.exists() else kept)
    earlier.rmdir()


class Folder:
    """A saved program's files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / MANIFEST).is_file():
            problem = f"has no {MANIFEST}" if path.exists() else "does not exist"
            raise ExplorerError(f"{path} {problem}. Name a folder that program.save() wrote.")
        try:
            self.manifest = json.loads((path / MANIFEST).read_bytes())
        except ValueError:
            raise self._damaged(MANIFEST, "is truncated or damaged") from None
        stored.require_format(self.manifest, FORMAT, VERSION, path / MANIFEST)

    def read_all(self) -> dict[str, bytes]:
        return {name: self._read(name, **facts) for name, facts in self.manifest["files"].items()}

    def _read(self, name: str, **facts: Any) -> bytes:
        path = self.path / name
        if path.name != name or not path.is_file():
            raise self._damaged(name, "is missing")
        data = path.read_bytes()
        if len(data) < facts["bytes"]:
            raise self._damaged(name, f"is truncated: it has {len(data)} of {facts['bytes']} bytes")
        if stored.digest(data) != facts["sha256"]:
            raise self._damaged(name, "is damaged, or was edited: its checksum differs")
        return data

    def _damaged(self, name: str, problem: str) -> ExplorerError:
        return ExplorerError(f"{self.path / name} {problem}. Copy or save the program again.")
