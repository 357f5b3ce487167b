"""The command that renders the course. Each lesson's own page is checked where the lesson runs."""

import sys

import nbformat
import pytest


def render(renderer, monkeypatch, folder, code):
    cells = [nbformat.v4.new_markdown_cell("# 1. A <b> & more"), nbformat.v4.new_code_cell(code)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "lesson.ipynb")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", ["render_course.py", "lesson.ipynb", "-o", "pages"])
    renderer["main"]()


def test_rendering_writes_pages_and_nothing_else(renderer, monkeypatch, tmp_path):
    render(renderer, monkeypatch, tmp_path, "open('export', 'w').close(); print(6 * 7 * 1001)")
    assert sorted(x.name for x in tmp_path.iterdir()) == ["lesson.ipynb", "pages"]
    assert not nbformat.read(tmp_path / "lesson.ipynb", as_version=4).cells[1].outputs
    assert "42042" in (tmp_path / "pages" / "lesson.html").read_text()
    index = (tmp_path / "pages" / "index.html").read_text()
    assert '<a href="lesson.html">1. A &lt;b&gt; &amp; more</a>' in index


def test_a_cell_that_fails_stops_the_rendering(renderer, monkeypatch, tmp_path):
    with pytest.raises(SystemExit, match=r"(?s)lesson.ipynb was not rendered.*ZeroDivisionError"):
        render(renderer, monkeypatch, tmp_path, "1 / 0")
