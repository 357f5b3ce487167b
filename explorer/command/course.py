"""The course's files: inside the package once it is installed, and beside it in a checkout."""

from __future__ import annotations

import json
import os
from pathlib import Path

from explorer import files
from explorer.errors import ExplorerError

_PACKAGE = Path(__file__).resolve().parent.parent


def course_files() -> dict[Path, Path]:
    """Returns each file of the course, by its path within the course."""
    for folder in (_PACKAGE / "_course", _PACKAGE.parent / "notebooks"):
        if found := [*sorted(folder.glob("*.ipynb")), *sorted(folder.glob("images/*.svg"))]:
            return {file.relative_to(folder): file for file in found}
    raise ExplorerError("This installation has no course. Install explorer again.")


def without_solutions(notebook: bytes) -> bytes:
    parsed = json.loads(notebook)
    cells = [x for x in parsed["cells"] if "solution" not in x["metadata"].get("tags", ())]
    return json.dumps(parsed | {"cells": cells}, indent=1).encode()


def copy_course(folder: Path, solutions: bool = True) -> list[Path]:
    """Adds the files that the folder lacks, and returns those. It never replaces one."""
    added = []
    try:
        for name, file in course_files().items():
            if not os.path.lexists(copy := folder / name):
                copy.parent.mkdir(parents=True, exist_ok=True)
                data, is_whole = file.read_bytes(), solutions or name.suffix != ".ipynb"
                files.replace(copy, data if is_whole else without_solutions(data))
                added.append(copy)
    except OSError as error:
        raise ExplorerError(
            f"The course cannot be copied to {folder}: {error.strerror}. Name a folder that can "
            "be written to."
        ) from None
    return added
