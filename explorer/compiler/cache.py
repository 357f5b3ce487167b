"""Compiler results on disk, shared safely by processes. A cache that fails is only a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from explorer import files
from explorer.settings import limit

# An entry is this line, the SHA-256 of the payload, and the payload.
_HEADER = b"explorer cache 1\n"
_SUFFIX = ".entry"


def folder() -> Path:
    if chosen := os.environ.get("EXPLORER_CACHE"):
        return Path(chosen)
    return platformdirs.user_cache_path("explorer", appauthor=False)


def key_for(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def read(key: str) -> bytes | None:
    """Returns an entry of the user's cache or of the one that `explorer warm` filled, or None."""
    own, shared = folder() / (key + _SUFFIX), os.environ.get("EXPLORER_SHARED_CACHE")
    payload = _payload(own) if _is_ours(own) else None
    return _payload(Path(shared, key + _SUFFIX)) if payload is None and shared else payload


def _is_ours(path: Path) -> bool:
    """Returns whether this user owns an entry. It is machine code, so another's is not run. Windows
    has no such owners, and keeps others out of the folder."""
    try:
        return not hasattr(os, "getuid") or path.stat().st_uid == os.getuid()
    except OSError:
        return False


def _payload(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes().removeprefix(_HEADER)
    except OSError:
        return None
    digest, payload = entry[:32], entry[32:]
    if digest != hashlib.sha256(payload).digest():
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the entries used longest ago go first
    return payload


def write(key: str, payload: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        entry = _HEADER + hashlib.sha256(payload).digest() + payload
        files.replace(folder() / (key + _SUFFIX), entry, mode=0o600, sync=False)
        _trim()


def _trim() -> None:
    entries = [(e.stat(), e.path) for e in os.scandir(folder()) if e.name.endswith(_SUFFIX)]
    excess = sum(stat.st_size for stat, _ in entries) - limit("EXPLORER_CACHE_MEGABYTES") * 2**20
    for stat, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
        if excess <= 0:
            return
        os.unlink(path)
        excess -= stat.st_size
