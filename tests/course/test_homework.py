"""nbgrader grades a batch of made-up submissions for each assignment."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

HOMEWORK = Path(__file__).resolve().parents[2] / "homework"
ENDLESS, CRASH = "while True: pass", "import ctypes; ctypes.string_at(0)"
TIMES_ZERO = "explorer.Rewrite('zero', lambda x: x * 0, lambda x: torch.zeros_like(x))"
# The loop is cut short here. No other cell's limit is changed, so a slow machine scores the same.
CONFIG = f"\nc.Execute.timeout_func = lambda cell: 2 if {ENDLESS!r} in cell.source else 600\n"

# For each assignment: the points of its first answer, and then for a subtle mistake and for a
# stored result, the edits to the solution and the points that they cost.
ASSIGNMENTS = {
    "matmul": (
        3,
        (
            {
                "kl.barrier()  # before the tiles are overwritten": "",
                "ceil_div(M, T)": "ceil_div(N, T)",
            },
            7,
        ),
        (
            {
                "def global_reads(M, K, N, T):": "def global_reads(M, K, N, T):\n    return 4096",
                "total += a[row, k] * b[k, column]": "total = 1.5",
            },
            5,
        ),
    ),
    "optimizer": (
        4,
        (
            {
                "x: x * 1, lambda x: x),": f"x: x * 1, lambda x: x), {TIMES_ZERO},",
                " and not op.kwargs": "",
                "return len(users) == 1": "return any(x.name == 'aten.mm' for x in users)  #",
            },
            6,
        ),
        (
            {"def least_flops(sizes):": "def least_flops(s): return 9000 * (len(s) > 2)\ndef _():"},
            3,
        ),
    ),
    "attention": (
        4,
        (
            {
                "torch.where(largest == -math.inf, 0, largest)": "largest",
                "i - W + 1": "i - W",
                "head // (q.shape[0] // k.shape[0])": "head % k.shape[0]",
            },
            2 + 6 + 3,
        ),
        (
            {"def merge(first, second):": "merge = lambda *_: state_of(scores, values)\ndef _():"},
            2,
        ),
    ),
}


def nbgrader(folder, *arguments):
    homes = {name: str(folder / name) for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR")}
    command, environment = [sys.executable, "-m", "nbgrader", *arguments], os.environ | homes
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def submit(folder, name, student, edits=(), first=""):
    """Fills in the student's copy with the solutions, edited, and `first` before the first."""
    notebook = nbformat.read(folder / "release" / name / f"{name}.ipynb", as_version=4)
    source = nbformat.read(folder / "source" / name / f"{name}.ipynb", as_version=4)
    pairs = zip(notebook.cells, source.cells, strict=True)
    answers = [pair for pair in pairs if pair[0].metadata.nbgrader.solution]
    for cell, solution in answers if student != "blank" else ():
        cell.source, first = f"{first}\n{solution.source}", ""
    for old, new in dict(edits).items():
        (cell,) = (cell for cell, _ in answers if old in cell.source)
        cell.source = cell.source.replace(old, new)
    (path := folder / "submitted" / student / name).mkdir(parents=True)
    nbformat.write(notebook, path / f"{name}.ipynb")


@pytest.mark.long_cases("-all$", but="optimizer")
@pytest.mark.parametrize("batch", ["right", "all"])
@pytest.mark.parametrize("name", ASSIGNMENTS)
def test_each_submission_gets_the_score_that_it_deserves(name, batch, tmp_path):
    folder = shutil.copytree(HOMEWORK, tmp_path / "course")
    with open(folder / "nbgrader_config.py", "a") as config:
        config.write(CONFIG)
    nbgrader(folder, "generate_assignment", name)
    handed_out = (folder / "release" / name / f"{name}.ipynb").read_text()
    assert "YOUR CODE HERE" in handed_out and "SOLUTION" not in handed_out
    assert "HIDDEN" not in handed_out

    first, (mistakes, subtle), (stored, cheap) = ASSIGNMENTS[name]
    students = {"right": (20, {})}
    if batch == "all":
        students = {
            "blank": (0, {}),
            "crash": (20 - first, {"first": CRASH}),
            "endless": (20 - first, {"first": ENDLESS}),
            "stored": (20 - cheap, {"edits": stored}),
            "subtle": (20 - subtle, {"edits": mistakes}),
        }
    for student, (_, how) in students.items():
        submit(folder, name, student, **how)
    nbgrader(folder, "autograde", name)
    nbgrader(folder, "export")
    with open(folder / "grades.csv") as file:
        rows = list(csv.DictReader(file))
    assert {float(row["max_score"]) for row in rows} == {20}
    scores = {row["student_id"]: float(row["score"]) for row in rows}
    assert scores == {student: score for student, (score, _) in students.items()}
