"""Runs a lesson in a real kernel, as Run All does, and keeps the kernel for questions."""

import ast
import contextlib
import os
import re
import runpy
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

ROOT = Path(__file__).resolve().parents[2]
PATIENCE_SECONDS = 900  # for one cell: only a failure waits this long


class Lesson:
    """Cells are found by their ids."""

    def __init__(self, client, folder):
        self.client, self.notebook, self.folder = client, client.nb, folder
        self.cells = {cell.id: cell for cell in self.notebook.cells}

    def run_all(self):
        for index, cell in enumerate(self.notebook.cells):
            self.client.execute_cell(cell, index)

    def text(self, id):
        """What a cell printed and showed."""
        return text_of(self.cells[id])

    def shown(self, id, mime_type):
        outputs = self.cells[id].outputs
        (data,) = (x.data[mime_type] for x in outputs if mime_type in x.get("data", ()))
        return data

    def labels(self, id):
        """The texts in a cell's figure."""
        return re.findall(r">([^<>]+)</(?:text|tspan)>", self.shown(id, "image/svg+xml"))

    def run(self, code):
        cell = nbformat.v4.new_code_cell(code)
        self.notebook.cells.append(cell)
        try:
            self.client.execute_cell(cell, len(self.notebook.cells) - 1)
        finally:
            self.notebook.cells.pop()
        return text_of(cell)

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr({expression}))"))

    def verdict_on(self, answer, part=""):
        """What the check says, once the exercise's cell is replaced by `answer`."""
        self.run(answer)
        try:
            return self.run(self.cells[f"check{part}"].source).strip()
        except CellExecutionError as error:
            return f"{error.ename}: {error.evalue}"

    def solution_of(self, part):
        return re.search(r"```python\n(.*?)```", self.cells[f"solution{part}"].source, re.S)[1]

    @property
    def solution(self):
        return self.solution_of("")


def text_of(cell):
    outputs = (x for x in cell.outputs if x.get("name") != "stderr")
    return "".join(x.get("text") or x.data.get("text/plain", "") + "\n" for x in outputs)


@pytest.fixture(scope="session")
def notebooks():
    return {x.stem: nbformat.read(x, as_version=4) for x in sorted(ROOT.glob("notebooks/*.ipynb"))}


@pytest.fixture(scope="session")
def renderer():
    return runpy.run_path(str(ROOT / "scripts" / "render_course.py"))


@pytest.fixture
def attend(notebooks, renderer, tmp_path):
    """Runs a lesson, and checks what holds for them all."""
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path / ".ipython"), "OMP_NUM_THREADS": "1"}

    def attend(name):
        notebook = nbformat.from_dict(notebooks[name])
        client = NotebookClient(notebook, timeout=PATIENCE_SECONDS, store_widget_state=False)
        kernels.enter_context(client.setup_kernel(cwd=tmp_path, env=environment))
        lesson = Lesson(client, tmp_path)
        lesson.run_all()

        outputs = [x for cell in notebook.cells for x in cell.get("outputs", ())]
        assert [x.text for x in outputs if x.get("name") == "stderr"] == []
        assert {x.name for x in tmp_path.iterdir()} <= {".ipython", "exports"}

        page = renderer["page_of"](notebook)
        figures = [x for x in outputs if any(y.startswith("image/") for y in x.get("data", ()))]
        figures += [x for x in outputs if x not in figures and "<img" in str(x.get("data"))]
        prose = "".join(x.source for x in notebook.cells if x.cell_type == "markdown")
        pictures = len(figures) + prose.count("](images/")
        assert len(re.findall(r'<img [^>]*src="data:image/', page)) == pictures
        assert page.count('display="block"') == prose.count("$$") // 2
        assert not re.findall(r"<script|<link|@import|src=\"(?!data:)|url\(['\"]?http", page)
        assert re.search(r"<summary>Solution</summary>\s*<div", page) and str(tmp_path) not in page

        checks = (id for id in lesson.cells if re.fullmatch(r"check(-\d)?", id))
        assert {lesson.text(id) for id in checks} == {"Not answered yet.\n"}
        return lesson

    with contextlib.ExitStack() as kernels:
        yield attend
