"""Finds and reads the MLIR files that users name."""

from __future__ import annotations

import math
import os
from pathlib import Path

import webencodings

from explorer.errors import ExplorerError
from explorer.settings import limit

_SHIPPED = Path(__file__).resolve().parent.parent / "kernels"


def read_mlir(given: str | os.PathLike[str]) -> tuple[str, Path]:
    data, path = read_bytes(given)
    return text_of(data), path


def read_bytes(given: str | os.PathLike[str]) -> tuple[bytes, Path]:
    """Returns a file's bytes and path. A bare name that is no file means a shipped kernel."""
    path = Path(given).expanduser()
    if not path.is_file() and path.parent.name in ("", "kernels") and not path.is_absolute():
        path = _SHIPPED / f"{path.stem}.mlir"
    try:
        return _bytes_in(path), path
    except OSError as error:
        shipped = ", ".join(sorted(kernel.name for kernel in _SHIPPED.glob("*.mlir")))
        raise ExplorerError(
            f"{os.fspath(given)!r} cannot be read: {error.strerror}. "
            f"The shipped kernels are: {shipped}."
        ) from None


def normalize_text(text: str) -> str:
    """Removes a byte-order mark, and converts line endings to LF."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def text_of(data: bytes) -> str:
    return normalize_text(webencodings.decode(data, webencodings.UTF8)[0])


def _bytes_in(path: Path) -> bytes:
    most = limit("EXPLORER_FILE_MEGABYTES")
    if (size := path.stat().st_size) > most * 2**20:
        raise ExplorerError(
            f"{path.name} has {math.ceil(size / 2**20):,} MB, and the limit is {most:g}. Pass "
            "weights as arguments, not as constants in the text, or raise EXPLORER_FILE_MEGABYTES."
        )
    return path.read_bytes()
