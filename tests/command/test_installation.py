"""`explorer lab`, `doctor` and `warm`, and what the package declares."""

import functools
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tomllib
import urllib.request
from pathlib import Path

import nbformat
import pytest
from packaging.requirements import Requirement

from explorer import versions
from explorer.command import doctor, main
from explorer.command.course import course_files
from explorer.compiler import cache

CHECKOUT = Path(__file__).parents[2]
EXPLORER = Path(sys.executable).with_name("explorer")
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())


def test_the_wheel_lists_every_package_and_every_file_of_the_course():
    tools = PROJECT["tool"]["setuptools"]
    found = (x.parent.relative_to(CHECKOUT) for x in CHECKOUT.glob("explorer/**/__init__.py"))
    assert {".".join(x.parts) for x in found} <= set(tools["packages"])
    patterns = ["*.py", *tools["package-data"]["*"], *tools["package-data"]["explorer._course"]]
    assert all(any(map(file.match, patterns)) for file in course_files())


@pytest.mark.parametrize("package", versions.SUPPORTED)
def test_the_package_admits_exactly_the_supported_releases(package):
    (required,) = (
        x for x in map(Requirement, PROJECT["project"]["dependencies"]) if x.name == package
    )
    releases = [f"{major}.{minor}" for major in range(1, 5) for minor in range(30)]
    assert (
        tuple(x for x in releases if f"{x}.1" in required.specifier)
        == (versions.SUPPORTED[package])
    )


def test_another_release_of_torch_is_warned_of_on_import(tmp_path):
    def warnings_with(release):
        (folder := tmp_path / release / "torch.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: torch\nVersion: {release}\n")
        command = [sys.executable, "-c", "import explorer"]
        return subprocess.run(command, cwd=folder.parent, capture_output=True, text=True).stderr

    assert warnings_with("2.14.1+cu130") == ""
    warning = warnings_with("2.15.0")
    assert "2.13 and 2.14, and 2.15.0 is installed" in warning and '"torch==2.14.*"' in warning


def test_lab_adds_what_is_missing_and_never_replaces_an_edit(tmp_path, capsys):
    folder, (first, *others) = tmp_path / "my cours é", (files := course_files())
    folder.mkdir()
    (folder / first.name).write_text("my answers")
    assert main(["lab", str(folder), "--copy-only"]) == 0
    assert (folder / first.name).read_text() == "my answers"
    assert all((folder / name).read_bytes() == files[name].read_bytes() for name in others)
    assert f"{len(others)} of its {len(others) + 1} files are new" in capsys.readouterr().out


def test_a_copy_for_a_class_has_every_cell_but_the_solutions(tmp_path):
    assert main(["lab", "--no-solutions", str(tmp_path), "--copy-only"]) == 0
    for name, file in course_files().items():
        if name.suffix == ".ipynb":
            whole, copy = (nbformat.read(x, as_version=4).cells for x in (file, tmp_path / name))
            assert copy == [cell for cell in whole if "<summary>Solution" not in cell.source]


def test_the_environment_is_built_with_pip_when_conda_cannot_solve(tmp_path):
    shutil.copytree(CHECKOUT / "scripts", tmp_path / "scripts")
    programs = {
        "micromamba": "exit 1",
        "python3": "mkdir -p .venv/bin; ln -s /bin/echo .venv/bin/python",
    }
    for name, code in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{code}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    said = subprocess.check_output(
        [tmp_path / "scripts/build-environment"], env=environment, text=True
    )
    assert "pip install --quiet --editable .[test]" in said and "built with pip" in said


def test_the_checkout_does_not_make_modules_of_jupyterlabs_own_scripts():
    """Node reads the nearest package.json, and `.venv` is below this one."""
    assert "type" not in json.loads((CHECKOUT / "package.json").read_text())


def test_a_copy_that_fails_leaves_no_half_of_a_lesson(tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        status = main(["lab", str(tmp_path), "--copy-only"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and "cannot be copied" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_lab_serves_the_course_and_opens_its_contents(tmp_path):
    homes = {f"JUPYTER_{x}_DIR": str(tmp_path / x) for x in ("DATA", "CONFIG", "RUNTIME")}
    options = ["--no-browser", "--port", "0", "--IdentityProvider.token", "secret", "--allow-root"]
    command = [EXPLORER, "lab", *options, tmp_path / "course"]
    with subprocess.Popen(command, env=os.environ | homes, stderr=subprocess.PIPE) as lab:
        try:
            banner = (re.search(rb"http://127.0.0.1:\d+/", line) for line in lab.stderr)
            url = next(filter(None, banner))[0].decode()
            get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            listed = json.load(get(f"{url}api/contents?token=secret"))["content"]
            assert {x["name"] for x in listed} == {file.parts[0] for file in course_files()}
            assert "/lab/tree/00-" in get(f"{url}?token=secret").url
        finally:
            lab.kill()


def test_only_lab_passes_options_on(capsys):
    with pytest.raises(SystemExit):
        main(["devices", "--port=1"])
    assert "unrecognized arguments: --port=1" in capsys.readouterr().err


def test_doctor_tries_each_part_and_gives_a_remedy_for_those_that_fail(tmp_path):
    (tmp_path / "pygraphviz.py").write_text("raise ImportError")
    (tmp_path / "mlir.py").touch()
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run([EXPLORER, "doctor"], env=environment, capture_output=True, text=True)
    lines = [line.split() for line in result.stdout.splitlines()]
    failing = {line[1]: line[0] for line in lines if line[0] in ("BROKEN", "missing")}
    assert failing == {"mlir-jit": "missing", "SVG": "BROKEN", "PNG,": "BROKEN"}
    assert {"cpu", "vulkan", "widget"} <= {line[1] for line in lines if line[0] == "ok"}
    assert result.returncode == 1 and '--no-deps "pygraphviz>=2"' in result.stdout


def test_doctor_goes_on_after_a_part_that_crashes():
    end = functools.partial(os._exit, 1)
    checks = [doctor.Diagnostic("", attempt, "") for attempt in (sys.getdefaultencoding, end)]
    works, crashes = (True, "utf-8"), (False, "It crashed the process")
    assert list(doctor._outcomes(checks + checks)) == [works, crashes] * 2


def test_warm_fills_a_cache_that_others_can_read_and_reports_a_cell_that_fails(
    tmp_path, capsys, monkeypatch
):
    cells = [
        "1 / 0",
        "from explorer.compiler import cache; cache.write('lesson', b'compiled')",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbformat.write(notebook, lesson := tmp_path / "lesson.IPYNB")
    before, shared = lesson.read_bytes(), tmp_path / "shared"
    assert main(["warm", str(tmp_path), "--into", str(shared)]) == 1
    assert "cell 1 raised ZeroDivisionError" in capsys.readouterr().out
    modes = [path.stat().st_mode & 0o777 for path in (shared, *shared.iterdir())]
    assert modes == [0o755, 0o644] and lesson.read_bytes() == before
    assert cache.read("lesson") is None
    monkeypatch.setenv("EXPLORER_SHARED_CACHE", str(shared))
    assert cache.read("lesson") == b"compiled"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["absent.ipynb"], "not a notebook"), (["--into", os.devnull + "/x"], "cannot be written")],
)
def test_warm_refuses_before_it_runs_anything(arguments, message, capsys):
    assert main(["warm", *arguments]) == 2 and message in capsys.readouterr().err
