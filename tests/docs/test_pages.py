"""The manual's examples run, and its links lead somewhere."""

import os
import re
import sys
import types
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import pytest
import torch
from markdown_it import MarkdownIt

from explorer import lazy

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def examples_in(page):
    """The code of each Python block, by the line of its fence."""
    fences = (token for token in tokens_of(page) if token.type == "fence")
    return {x.map[0] + 1: x.content for x in fences if x.info.split()[:1] in (["python"], ["py"])}


def links_in(page):
    for block in tokens_of(page):
        for token in (block, *(block.children or ())):
            if token.type in ("html_block", "html_inline"):
                yield from re.findall(r'\b(?:href|src|srcset)="([^"]*)"', token.content)
            elif token.type in ("link_open", "image"):
                yield token.attrGet("href") or token.attrGet("src") or ""


def anchors_in(page):
    """As GitHub derives them from the headings."""
    tokens = tokens_of(page)
    headings = (tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open")
    texts = ("".join(part.content for part in heading.children) for heading in headings)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


def destinations_of(page):
    """The path and the anchor of each relative link."""
    for link in links_in(page):
        if not (parts := urlsplit(link)).scheme:
            path = (page.parent / unquote(parts.path)).resolve() if parts.path else page
            yield link, path, unquote(parts.fragment)


def broken_links_in(page):
    return [
        link
        for link, path, anchor in destinations_of(page)
        if not path.exists() or (anchor and path.suffix == ".md" and anchor not in anchors_in(path))
    ]


def run_examples(page, folder):
    """Each block gets a file, as a cell does, because a trace reads its source lines."""
    module = types.ModuleType("example")
    with mock.patch.dict(os.environ), torch.enable_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        patch.syspath_prepend(folder)
        patch.chdir(folder)
        try:
            for line, code in examples_in(page).items():
                path = folder / f"{page.stem}-at-line-{line}.py"
                path.write_text(code, encoding="utf-8")
                exec(compile(code, str(path), "exec"), vars(module))
        finally:
            lazy.shutdown()


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.filterwarnings("ignore::explorer.errors.FallbackWarning")  # a page may show one
@pytest.mark.parametrize("page", list(filter(examples_in, PAGES)), ids=name_of)
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    run_examples(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_of_a_page_lead_somewhere(page):
    assert broken_links_in(page) == []


def test_every_page_can_be_reached_from_the_readme():
    reached = [PAGES[0]]
    for page in reached:
        linked = {
            path / "README.md" if path.is_dir() else path for _, path, _ in destinations_of(page)
        }
        reached += linked.intersection(PAGES).difference(reached)
    assert [name_of(page) for page in PAGES if page not in reached] == []


def test_a_faulty_page_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `good` title\n\n[a](page.md#a-good-title) [b](#a-bad-title) ![c](lost.png)\n\n"
        '<img src="gone.svg">\n\n```python\nx = 0\n```\n\n```text\nnot code\n```\n\n'
        "- A block in a list:\n\n  ```python\n  1 / x\n  ```\n"
    )
    assert broken_links_in(page) == ["#a-bad-title", "lost.png", "gone.svg"]
    with pytest.raises(ZeroDivisionError):
        run_examples(page, tmp_path)
