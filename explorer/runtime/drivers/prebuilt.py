"""The small CPU modules that work around a runtime or a driver."""

from __future__ import annotations

import platform
import sys
import zlib
from dataclasses import replace
from pathlib import Path

from explorer.compiler.compilation import compile_mlir
from explorer.target import cpu


def path_of(name: str, source: str) -> Path:
    """Returns the path of a shipped binary, whose name has a checksum of its MLIR."""
    checksum = zlib.crc32(source.encode())
    return Path(__file__).with_name(
        f"{name}-{sys.platform}-{platform.machine()}-{checksum:08x}.vmfb"
    )


def binary(name: str, source: str) -> bytes:
    """Returns a module for any processor of this architecture. Those for Linux on x86-64 are
    shipped, so that a saved program needs no compile. To ship one, write it to `path_of`."""
    if (path := path_of(name, source)).is_file():
        return path.read_bytes()
    generic = tuple(flag.replace("=host", "=generic") for flag in cpu.TARGET.flags)
    return compile_mlir(source, replace(cpu.TARGET, flags=generic), optimize=False).code
