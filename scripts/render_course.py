"""Runs the lessons, and writes each as an HTML page that needs no network."""

from __future__ import annotations

import argparse
import base64
import html
import mimetypes
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import nbformat
from latex2mathml.converter import convert
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbconvert import HTMLExporter

ROOT = Path(__file__).resolve().parent.parent

# nbconvert's own page loads three libraries from the web, and the lessons need none of them.
TEMPLATE = """
{% extends "lab/index.html.j2" %}
{% block html_head_js %}{% endblock %}
{% block html_head_js_mathjax %}{% endblock %}
{% block html_head_js_mermaidjs %}{% endblock %}
{% block html_head_css %}
<style>
  main { max-width: 70rem; margin: auto; }
  .jp-InputArea-editor, .jp-RenderedText { overflow-x: auto; }
  .jp-RenderedText pre { white-space: pre; }
  .jp-RenderedSVG img { max-width: 100%; height: auto; }
  .jp-OutputArea-output pre { font-family: var(--jp-code-font-family); }
  summary { cursor: pointer; }
</style>
{% endblock %}
"""
PARAGRAPH, FORMULA = re.compile(r"<(p|li)>.*?</\1>", re.S), re.compile(r"(\$\$?)(\S[^$<]*?)\1")


def title_of(notebook: nbformat.NotebookNode) -> str:
    return notebook.cells[0].source.partition("\n")[0].lstrip("# ")


def page_of(notebook: nbformat.NotebookNode, folder: Path = ROOT / "notebooks") -> str:
    """Returns the page, with the pictures from `folder` in it. A widget needs a kernel, so the
    page has the picture that each one shows after itself."""
    exporter = HTMLExporter(raw_template=TEMPLATE)
    page = exporter.from_notebook_node(notebook, {"metadata": {"name": title_of(notebook)}})[0]
    # nbconvert's own `embed_images` would close each <details> before the solution in it.
    page = re.sub(r'(?<= src=")images/[^"]+', lambda name: _data_url(folder / name[0]), page)
    page = re.sub(r'(<a href="[^":]+)\.ipynb"', r'\1.html"', page)
    return PARAGRAPH.sub(lambda found: FORMULA.sub(_mathml, found[0]), page)


def _data_url(file: Path) -> str:
    data = base64.b64encode(file.read_bytes()).decode()
    return f"data:{mimetypes.guess_type(file)[0]};base64,{data}"


def _mathml(formula: re.Match[str]) -> str:
    """Browsers typeset MathML by themselves, and MathJax would come from the web."""
    return convert(html.unescape(formula[2]), display="block" if formula[1] == "$$" else "inline")


def index_of(titles: Mapping[str, str]) -> str:
    links = (f'<a href="{html.escape(x)}">{html.escape(titles[x])}</a>' for x in titles)
    contents = nbformat.v4.new_markdown_cell("\n\n".join(["# The course", *links]))
    return page_of(nbformat.v4.new_notebook(cells=[contents]))


def executed(path: Path) -> nbformat.NotebookNode:
    """In an empty folder, since lessons export files."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        return NotebookClient(notebook, store_widget_state=False).execute(cwd=folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="default: the whole course")
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "build" / "course")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    titles = {}
    for path in options.notebooks or sorted(ROOT.glob("notebooks/*.ipynb")):
        try:
            notebook = executed(path)
        except (OSError, CellExecutionError) as error:
            raise SystemExit(f"{path} was not rendered. {error}") from None
        page = options.output / f"{path.stem}.html"
        page.write_text(page_of(notebook, path.parent), encoding="utf-8")
        titles[page.name] = title_of(notebook)
        print(page, flush=True)
    (options.output / "index.html").write_text(index_of(titles), encoding="utf-8")
    print(options.output / "index.html")


if __name__ == "__main__":
    main()
