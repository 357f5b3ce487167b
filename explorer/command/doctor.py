"""`explorer doctor`: tests each part, and gives the command that fixes one that fails."""

from __future__ import annotations

import argparse
import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import explorer
from explorer import versions
from explorer.errors import ExplorerError
from explorer.processes import ChildFailed, Worker

_WORKS, _BROKEN = 0, 1
_LINUX_VULKAN = (
    "install your GPU's driver, or with no GPU: sudo apt install libvulkan1 mesa-vulkan-drivers, "
    "or conda install -c conda-forge mesa-lavapipe libvulkan-loader"
)
_VULKAN = {
    "darwin": 'IREE has no Vulkan on macOS, so read its code with computation.lower("vulkan")',
    "win32": "install the latest driver from the maker of your GPU, which brings Vulkan",
}
_EXTENSIONS = ("@jupyter-widgets/jupyterlab-manager", "anywidget")


class Diagnostic(NamedTuple):
    name: str
    attempt: Callable[[], str]  # says what it found, or raises
    remedy: str
    is_optional: bool = False


def add_to(subparsers: Any) -> None:
    subparsers.add_parser(
        "doctor",
        help="try each part of the installation",
        description="The exit status is 1 if a part that is not optional fails.",
    ).set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    checks, status = _checks(), _WORKS
    width = max(len(check.name) for check in checks)
    for check, (works, detail) in zip(checks, _outcomes(checks), strict=True):
        verdict = "ok" if works else "missing" if check.is_optional else "BROKEN"
        print(f"{verdict:7}  {check.name:{width}}  {detail}", flush=True)
        if not works:
            print(f"{'':7}  {'':{width}}  To fix this: {check.remedy}")
            status = status if check.is_optional else _BROKEN
    return status


def _checks() -> list[Diagnostic]:
    def reinstall(*packages: str) -> str:
        return "pip install --force-reinstall --no-deps " + " ".join(f'"{x}"' for x in packages)

    def pinned(*packages: str) -> str:
        return reinstall(*(f"{x}=={versions.SUPPORTED[x][-1]}.*" for x in packages))

    def device(name: str) -> Callable[[], str]:
        return functools.partial(_device, name)

    setter = "setx" if sys.platform == "win32" else "export"
    return [
        *(
            Diagnostic(x, functools.partial(_version, x), versions.remedy(x))
            for x in versions.SUPPORTED
        ),
        Diagnostic(
            "compile cache", _cache, f"{setter} EXPLORER_CACHE=FOLDER, one that you can write to"
        ),
        Diagnostic("tracing", _tracing, versions.remedy("torch")),
        Diagnostic("cpu", device("cpu"), pinned("iree-base-compiler", "iree-base-runtime")),
        Diagnostic(
            "vulkan", device("vulkan"), _VULKAN.get(sys.platform, _LINUX_VULKAN), is_optional=True
        ),
        Diagnostic(
            "mlir-jit",
            device("mlir-jit"),
            "conda install -c conda-forge mlir-python-bindings=19",
            is_optional=True,
        ),
        Diagnostic("SVG figures", functools.partial(_figure, "svg"), reinstall("pygraphviz>=2")),
        Diagnostic(
            "PNG, PDF",
            functools.partial(_figure, "png", "pdf"),
            reinstall("pygraphviz>=2", "vl-convert-python"),
        ),
        Diagnostic("widget", _widget, reinstall("anywidget", "ipywidgets", "jupyterlab_widgets")),
        Diagnostic("JupyterLab", _lab, "pip install jupyterlab"),
    ]


def _outcomes(checks: Sequence[Diagnostic]) -> Iterator[tuple[bool, str]]:
    """Runs the checks in a child process, and starts another if one of them crashes it."""
    pending = list(checks)
    while pending:
        with Worker(__file__, os.environ | {"PYTHONWARNINGS": "ignore"}, stderr=None) as worker:
            try:
                while pending:
                    yield worker.call("outcome", pending.pop(0).attempt)
            except ChildFailed:
                yield False, "It crashed the process"


def outcome(attempt: Callable[[], str]) -> tuple[bool, str]:
    try:
        return True, attempt()
    except ExplorerError as error:  # only its cause, without a place in IREE's source
        cause = re.sub(r"\S+:\d+: [A-Z_]+; ", "", str(error))
        return False, re.split(r"[.;]\s|\n", cause)[0].removesuffix(".")
    except Exception as error:
        return False, f"{type(error).__name__}: {error}".partition("\n")[0]


def _version(package: str) -> str:
    if not versions.is_supported(package):
        raise ExplorerError(f"{versions.complaint(package)}.")
    return str(versions.installed(package))


def _cache() -> str:
    from explorer.compiler import cache

    cache.folder().mkdir(0o700, parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=cache.folder()).close()
    if not (shared := os.environ.get("EXPLORER_SHARED_CACHE")):
        return str(cache.folder())
    readable = sum(os.access(entry, os.R_OK) for entry in Path(shared).glob("*.entry"))
    return f"{cache.folder()}, and {readable} shared entries in {shared}"


@functools.cache
def _example() -> tuple[Any, Any, Any]:
    import torch

    model, x = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU()), torch.randn(2, 4)
    return explorer.trace(model, x), x, model(x)


def _tracing() -> str:
    if "torch.aten.relu" not in _example()[0].to_string():
        raise ExplorerError("The trace of a ReLU has no ReLU in it.")
    return "a model becomes MLIR"


def _device(name: str) -> str:
    """Compiles and runs on a device. The cache is empty, so that the compiler really runs."""
    import torch

    computation, x, expected = _example()
    with tempfile.TemporaryDirectory(prefix="explorer-") as empty:
        os.environ.update(EXPLORER_CACHE=empty, EXPLORER_SHARED_CACHE="")
        program = computation.compile(name, strict=True)
    torch.testing.assert_close(program(x), expected)
    return str(program.device.description)


def _figure(*formats: str) -> str:
    figure = _example()[0].draw()
    return ", ".join(f"{len(figure.to_bytes(x)):,} bytes of {x.upper()}" for x in formats)


def _widget() -> str:
    from jupyter_core.paths import jupyter_path

    explorer.explore(_example()[0]).close()
    folders = jupyter_path("labextensions")
    for extension in _EXTENSIONS:
        if not any(Path(folder, extension).is_dir() for folder in folders):
            raise ExplorerError(f"JupyterLab would not find its extension {extension}.")
    return f"anywidget {versions.installed('anywidget')}"


def _lab() -> str:
    if not (version := versions.installed("jupyterlab")):
        raise ExplorerError("It is not installed.")
    return version
