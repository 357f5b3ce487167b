"""Lines of code as HTML that looks the same in JupyterLab, VS Code and an exported page."""

from __future__ import annotations

import html
from collections.abc import Iterable

CODE_STYLE = (
    "font-family:var(--jp-code-font-family,monospace);font-size:var(--jp-code-font-size,13px);"
    "line-height:1.35;white-space:pre-wrap;overflow-wrap:anywhere"
)


def code_row(margin: str, markup: str, indent: int, tint: str = "none") -> str:
    """Returns one line as HTML. A long line wraps with a hanging indent."""
    hang = len(margin) + indent + 4
    return (
        f'<div style="padding-left:{hang}ch;text-indent:-{hang}ch;background:{tint}">'
        f'<span style="color:#888;user-select:none">{html.escape(margin)}</span>{markup} </div>'
    )


def code_block(rows: Iterable[str]) -> str:
    """Returns rows as a scrolling block, whose classes keep MathJax off the `$` in names."""
    style = f"{CODE_STYLE};max-height:64em;overflow:auto;margin:.5em 0"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(rows)}</div>'
