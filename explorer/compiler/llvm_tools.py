"""Finds the programs that come with upstream MLIR and LLVM."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from explorer.errors import CompileError


def tool(name: str) -> str:
    """Returns the path of a tool, preferring this environment's even if it is not activated."""
    folders = [str(Path(sys.executable).parent), os.environ.get("PATH", "")]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise CompileError(
        f"This needs {name}, which is not installed: conda install -c conda-forge mlir=19 "
        "llvm-tools=19"
    )
