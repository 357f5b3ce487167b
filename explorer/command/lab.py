"""`explorer lab`: copies the course to a folder, and opens it in JupyterLab."""

from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess
import sys
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from explorer.command.course import copy_course, course_files
from explorer.errors import ExplorerError


def add_to(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "lab",
        help="copy the course to a folder and start JupyterLab",
        description="A file that is in the folder already is never replaced. Other options, "
        "such as --port 8890 or --no-browser, go to JupyterLab.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "folder", nargs="?", type=Path, default="explorer-course", help="(default: %(default)s)"
    )
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.add_argument("--no-solutions", action="store_true", help="copy it for a class")
    parser.set_defaults(run=run, passed_on=[])


def with_values_attached(arguments: Sequence[str]) -> list[str]:
    """Turns `--port 8890` into `--port=8890`, since argparse would take 8890 for the folder."""
    joined: list[str] = []
    for word in arguments:
        if joined and not word.startswith("-") and _takes_a_value(joined[-1]):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _takes_a_value(word: str) -> bool:
    if not word.startswith("--") or "=" in word or word in ("--copy-only", "--no-solutions"):
        return False
    from jupyterlab.labapp import LabApp

    return word[2:] not in LabApp.flags


def run(options: argparse.Namespace) -> int:
    folder, files = options.folder.expanduser().absolute(), course_files()
    added = len(copy_course(folder, solutions=not options.no_solutions))
    print(f"The course is in {folder}: {added} of its {len(files)} files are new.")
    if added < len(files):
        kept = ", with any solutions that they had" * options.no_solutions
        print(f"The others are as you left them{kept}. Delete one to get a fresh copy of it.")
    if options.copy_only or "JUPYTERHUB_USER" in os.environ:  # a hub has started Lab already
        return 0
    if not importlib.util.find_spec("jupyterlab"):
        raise ExplorerError("JupyterLab is not installed. To fix this: pip install jupyterlab")
    first = next(file.name for file in files if file.suffix == ".ipynb")
    command = [sys.executable, "-P", "-m", "jupyterlab", f"--ServerApp.root_dir={folder}"]
    command.append(f"--LabApp.default_url=/lab/tree/{urllib.parse.quote(first)}")
    # Cells can then run IREE's tools, even if the environment was never activated.
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    sys.stdout.flush()
    command, environment = [*command, *options.passed_on], os.environ | {"PATH": path}
    if os.name == "nt":  # whose exec would give the console back while JupyterLab runs
        return subprocess.call(command, env=environment)
    os.execve(sys.executable, command, environment)
