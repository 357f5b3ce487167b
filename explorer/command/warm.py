"""`explorer warm`: runs notebooks, so that their compiles are in a cache before a lesson."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from explorer.command.course import copy_course
from explorer.errors import ExplorerError

_ALL_RAN, _SOME_FAILED = 0, 1


def add_to(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "warm",
        help="fill the compile cache by running notebooks",
        description="Each notebook runs in its own folder, and is not changed. The exit status "
        "is 1 if a cell fails.",
    )
    parser.add_argument(
        "notebooks", nargs="*", type=Path, help="or folders of them (default: the course)"
    )
    parser.add_argument(
        "--into",
        type=Path,
        metavar="FOLDER",
        help="fill a folder that all users can read through EXPLORER_SHARED_CACHE "
        "(default: your own cache)",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from explorer.compiler import cache

    folder = (options.into or cache.folder()).expanduser().absolute()
    # What another shared cache holds would be found there, and so be missing here.
    environment = os.environ | {"EXPLORER_CACHE": str(folder), "EXPLORER_SHARED_CACHE": ""}
    with tempfile.TemporaryDirectory(prefix="explorer-") as scratch:
        if not options.notebooks:
            copy_course(Path(scratch))
        notebooks = [x for path in options.notebooks or [Path(scratch)] for x in _notebooks(path)]
        _prepare(folder, is_shared=bool(options.into))
        try:
            ran = [_execute(notebook, environment, Path(scratch)) for notebook in notebooks]
        finally:
            entries = list(folder.glob("*.entry"))
            for entry in entries if options.into else ():
                entry.chmod(0o644)
    megabytes = sum(entry.stat().st_size for entry in entries) / 1e6
    print(f"{folder} has {len(entries)} entries, {megabytes:.1f} MB.")
    return _ALL_RAN if all(ran) else _SOME_FAILED


def _notebooks(path: Path) -> list[Path]:
    given = sorted(path.iterdir()) if path.is_dir() else [path]
    found = [file for file in given if file.suffix.lower() == ".ipynb" and file.is_file()]
    if not found:
        raise ExplorerError(f"{path} is not a notebook, or a folder that holds one.")
    return found


def _prepare(folder: Path, is_shared: bool) -> None:
    """Creates the folder and checks that it is writable. The cache would fail silently."""
    try:
        is_new = not folder.exists()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if is_new and is_shared:
            folder.chmod(0o755)
    except OSError as error:
        raise ExplorerError(
            f"The cache {folder} cannot be written: {error.strerror}. Name another with --into."
        ) from None


def _execute(path: Path, environment: dict[str, str], scratch: Path) -> bool:
    """Runs a notebook. It goes on after a failing cell, since an exercise may be meant to fail."""
    import nbclient
    import nbformat
    from traitlets.config import Config

    print(f"{path.name}: ", end="", flush=True)
    started = time.monotonic()
    # Over TCP, the other users of a server could listen to the kernel.
    private = Config(KernelManager={"transport": "ipc", "ip": str(scratch / "kernel")})
    try:
        notebook = nbformat.read(path, as_version=4)
        client = nbclient.NotebookClient(
            notebook, kernel_name="python3", allow_errors=True, config=private
        )
        client.execute(cwd=path.parent, env=environment)
    except (OSError, ValueError, AttributeError, nbformat.ValidationError, RuntimeError) as error:
        print(f"cannot be run: {error}")
        return False
    errors = [
        f"  cell {cell.execution_count} raised {output.ename}: {output.evalue}"
        for cell in notebook.cells
        for output in cell.get("outputs", ())
        if output.output_type == "error" and "raises-exception" not in cell.metadata.get("tags", ())
    ]
    print(f"{time.monotonic() - started:.0f} s", *(x.partition("\n")[0] for x in errors), sep="\n")
    return not errors
