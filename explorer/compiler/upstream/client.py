"""Reaches upstream MLIR, which is only ever loaded in a child process.

Its passes and its JIT can crash.
"""

from __future__ import annotations

import sys
from typing import Any

from explorer.compiler import process
from explorer.compiler.upstream import worker

_server = process.Server([sys.executable, "-P", worker.__file__])


def ask(function: str, *args: Any, alone: bool = False) -> Any:
    """Calls a function of `worker`. Raises `process.Failed`.

    Code that may corrupt memory runs `alone`, in a process that serves nothing else.
    """
    server = process.Server(_server.command, most_requests=1) if alone else _server
    result, error = server.ask((function, args))
    if error:
        raise process.Failed(process.Outcome(1, b"", error))
    return result
