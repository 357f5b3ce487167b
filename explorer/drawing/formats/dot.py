"""A diagram as DOT, for those who want to edit it and run Graphviz themselves."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence

from explorer.drawing import font_metrics, formulas
from explorer.drawing.diagram.model import Cluster, Diagram, Node
from explorer.drawing.diagram.parts import FigurePart
from explorer.drawing.layout import node_text
from explorer.drawing.layout.ranks import arriving_stubs, rank, stub_names
from explorer.drawing.options import DrawOptions
from explorer.drawing.overlay.training import BADGES
from explorer.drawing.themes import THEMES, Theme, ink_on


def to_dot(
    diagram: Diagram,
    parts: Mapping[Node | Cluster, FigurePart],
    options: DrawOptions,
    direction: str,
) -> str:
    ranking, theme, title = rank(diagram, False), THEMES[options.theme], options.title
    flow = {"down": "TB", "right": "LR", "up": "BT"}[direction]
    font = f'fontname="Helvetica", fontcolor="{theme.ink}", color="{theme.line}"'
    lines = [
        "digraph explorer {",
        f'  graph [{font}, rankdir={flow}, bgcolor="{theme.paper}", '
        f"ranksep=0.3, newrank=true, labelloc=t, label={_quoted(title)}]",
        f'  node [{font}, shape=box, style="rounded,filled", '
        f'fillcolor="{theme.paper}", height=0.3]',
        f"  edge [{font}, fontsize=12, arrowsize=0.7]",
        *_members(diagram.nodes, 0, parts, theme),
    ]
    for edge in ranking.drawn:
        look = f"label={_quoted(f' {edge.text}')}"
        look += f', color="{edge.look.colour}"' if edge.look.colour else ""
        lines.append(f"  {parts[edge.source].id} -> {parts[edge.target].id} [{look}]")
    names = stub_names(diagram, ranking.stubs, False)
    for node, name in names.items():
        lines += _stub(f"{parts[node].id}_out", name, f"{parts[node].id} -> {{}}")
    for number, (node, name) in enumerate(arriving_stubs(diagram, ranking.stubs, names)):
        lines += _stub(f"stub{number}", name, f"{{}} -> {parts[node].id}")
    return "\n".join([*lines, *_legend(diagram, theme), "}\n"])


def _quoted(*lines: str) -> str:
    """Returns a DOT label. Graphviz reads backslashes and HTML entities even between quotes."""
    lines = tuple(part for line in lines for part in line.split(formulas.LINE_BREAK))
    if any(formulas.OPEN in line for line in lines):
        marked_up = (formulas.as_html(font_metrics.clean(x)).replace("\\", "\\\\") for x in lines)
        return f"<{'<br/>'.join(marked_up)}>"
    safe = (
        font_metrics.clean(x).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        for x in lines
    )
    return '"' + "\\n".join(safe) + '"'


def _members(
    nodes: Sequence[Node], level: int, parts: Mapping[Node | Cluster, FigurePart], theme: Theme
) -> list[str]:
    lines = []
    for member in {node.clusters[level] if node.clusters[level:] else node: None for node in nodes}:
        if isinstance(member, Node):
            lines.append(f"{parts[member].id} [{_look(member, theme)}]")
            continue
        style = "rounded,filled,dashed" if member.style == "kernel" else "rounded,filled"
        lines += [
            f"subgraph cluster_{parts[member].id} {{",
            f"  graph [label={_quoted(f'{member.label}  {member.detail}'.strip())}, labeljust=l, "
            f'style="{style}", fillcolor="{theme.frames[level % 2]}"]',
            *_members([x for x in nodes if member in x.clusters], level + 1, parts, theme),
            "}",
        ]
    return [f"  {line}" for line in lines]


def _look(node: Node, theme: Theme) -> str:
    if node.form == "sign":
        return f"label={_quoted(node.second_line)}, shape=circle, fixedsize=true, width=0.3"
    fill = node.fill or theme.roles[node.role]
    label = _quoted(*(line.text for line in node_text.node_block(node).lines), *node.badges)
    extras = ", peripheries=2" if node.form == "stack" else ""
    extras += ", penwidth=3" if node.is_marked else ""
    return f'label={label}, fillcolor="{fill}", fontcolor="{ink_on(fill)}"{extras}'


def _stub(id: str, name: str, edge: str) -> list[str]:
    return [f"  {id} [label={_quoted(name)}, shape=plain, style=solid]", f"  {edge.format(id)}"]


def _legend(diagram: Diagram, theme: Theme) -> list[str]:
    """Returns the legend's lines of DOT. Badges are spelled out in their nodes, so need none."""
    legends = [x for x in diagram.legends if not any(y in BADGES for y, _ in x.entries)]
    if not legends:
        return []
    rows = [row for x in legends for row in [(theme.paper, x.title), *x.entries]]
    cells = "".join(
        f'<tr><td width="20" bgcolor="{colour or theme.paper}"></td><td align="left">'
        + html.escape(font_metrics.clean(words)).replace("\\", "\\\\")
        + "</td></tr>"
        for colour, words in rows
    )
    return [f'  legend [shape=plain, style=solid, label=<<table border="0">{cells}</table>>]']
