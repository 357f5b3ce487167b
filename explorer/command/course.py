"""The course's files: inside the package once it is installed, and beside it in a checkout."""

from __future__ import annotations

import os
from pathlib import Path

from explorer import files
from explorer.errors import ExplorerError

_PACKAGE = Path(__file__).resolve().parent.parent


def course_files() -> list[Path]:
    for folder in (_PACKAGE / "_course", _PACKAGE.parent / "notebooks"):
        if any(folder.glob("*.ipynb")):
            return sorted(x for x in folder.iterdir() if x.is_file() and x.name[0] != ".")
    raise ExplorerError("This installation has no course. Install explorer again.")


def copy_course(folder: Path) -> list[Path]:
    """Adds the files that the folder lacks, and returns those. It never replaces one."""
    added = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in course_files():
            if not os.path.lexists(folder / file.name):
                files.replace(folder / file.name, file.read_bytes())
                added.append(folder / file.name)
    except OSError as error:
        raise ExplorerError(
            f"The course cannot be copied to {folder}: {error.strerror}. Name a folder that can "
            "be written to."
        ) from None
    return added
