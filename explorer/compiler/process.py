"""Runs a compiler's tools, within the time limit of a compile."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import os
import re
from collections.abc import Iterator, Sequence

from explorer import processes
from explorer.errors import CompileError
from explorer.settings import limit

_QUOTE = re.compile(r"^(.*)\n *\^$\n?", re.M)  # a line, and a caret below it


class Failed(processes.ChildFailed, CompileError):
    """A tool reported an error, or crashed."""


@functools.cache
def tool(name: str) -> str:
    """Returns the path of an IREE binary. The command on PATH is a slow Python wrapper."""
    from iree.compiler.tools import binaries

    return binaries.find_tool(name)


@functools.cache
def iree_version() -> str:
    return importlib.metadata.version("iree-base-compiler")


class TimedOut(CompileError):
    """A child was stopped at the time limit."""


def run(command: Sequence[str], text: str | bytes = "") -> tuple[bytes, str]:
    """Feeds `text` to a command, and returns its output and diagnostics. Raises `Failed`."""
    data = text.encode() if isinstance(text, str) else text
    with time_limit() as seconds:
        try:
            output, diagnostics = processes.run(command, data, seconds, env=environment())
        except processes.ChildFailed as failure:
            raise Failed(_quoting_only(data, failure.diagnostics), failure.status) from None
    return output, _quoting_only(data, diagnostics)


def _quoting_only(given: bytes, diagnostics: str) -> str:
    """Drops the quoted lines that are not from the tool's own input. MLIR's tools quote the line of
    any local file that a location names."""
    return _QUOTE.sub(lambda x: x[0] if x[1].strip().encode() in given else "", diagnostics)


def output_of(command: Sequence[str], text: str | bytes = "") -> bytes:
    return run(command, text)[0]


def environment() -> dict[str, str]:
    return os.environ | {"LLVM_DISABLE_SYMBOLIZATION": "1"}


@contextlib.contextmanager
def time_limit() -> Iterator[float]:
    """Gives the seconds that a child may take, and makes its failures those of a compile."""
    seconds = limit("EXPLORER_COMPILE_SECONDS")
    try:
        yield seconds
    except processes.ChildFailed as failure:
        raise Failed(failure.diagnostics, failure.status) from None
    except TimeoutError:
        raise TimedOut(
            f"The compiler did not finish in {seconds:g} s. Try optimize=False or a smaller "
            "model, or raise EXPLORER_COMPILE_SECONDS."
        ) from None
    except OSError as error:
        raise CompileError(
            f"The compiler could not be started: {error}. Reinstall iree-base-compiler."
        ) from None
