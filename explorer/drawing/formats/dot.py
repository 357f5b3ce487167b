"""A diagram as DOT, for those who want to edit it and run Graphviz themselves."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence

from explorer.drawing.layout import font_metrics, node_text
from explorer.drawing.layout.layered import Ribbon
from explorer.drawing.layout.ranks import arriving_stubs, stub_names
from explorer.drawing.structure.diagram import Cluster, Diagram, Node
from explorer.drawing.structure.parts import Part
from explorer.drawing.themes import Theme, ink_on


def to_dot(ribbon: Ribbon, parts: Mapping[Node | Cluster, Part], theme: Theme, title: str) -> str:
    diagram, ranking = ribbon.diagram, ribbon.ranking
    font = f'fontname="Helvetica", fontcolor="{theme.ink}", color="{theme.line}"'
    lines = [
        "digraph explorer {",
        f'  graph [{font}, rankdir={"TB" if ribbon.is_down else "LR"}, bgcolor="{theme.paper}", '
        f"ranksep=0.3, newrank=true, labelloc=t, label={_quoted(title)}]",
        f'  node [{font}, shape=box, style="rounded,filled", '
        f'fillcolor="{theme.paper}", height=0.3]',
        f"  edge [{font}, fontsize=12, arrowsize=0.7]",
        *_members(diagram.nodes, 0, parts, theme),
    ]
    for edge in ranking.drawn:
        label = _quoted(f" {edge.shape}")
        lines.append(f"  {parts[edge.source].id} -> {parts[edge.target].id} [label={label}]")
    names = stub_names(diagram, ranking.stubs, False)
    for node, name in names.items():
        lines += _stub(f"{parts[node].id}_out", name, f"{parts[node].id} -> {{}}")
    for number, (node, name) in enumerate(arriving_stubs(diagram, ranking.stubs, names)):
        lines += _stub(f"stub{number}", name, f"{{}} -> {parts[node].id}")
    return "\n".join([*lines, *_legend(diagram, theme), "}\n"])


def _quoted(*lines: str) -> str:
    """Graphviz reads backslashes and HTML entities even between quotes."""
    safe = (
        font_metrics.clean(x).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        for x in lines
    )
    return '"' + "\\n".join(safe) + '"'


def _members(
    nodes: Sequence[Node], level: int, parts: Mapping[Node | Cluster, Part], theme: Theme
) -> list[str]:
    lines = []
    for unit in {node.clusters[level] if node.clusters[level:] else node: None for node in nodes}:
        if isinstance(unit, Node):
            lines.append(f"{parts[unit].id} [{_look(unit, theme)}]")
            continue
        style = "rounded,filled" + ",dashed" * (unit.style == "kernel")
        lines += [
            f"subgraph cluster_{parts[unit].id} {{",
            f"  graph [label={_quoted(f'{unit.label}  {unit.detail}'.strip())}, labeljust=l, "
            f'style="{style}", fillcolor="{theme.frames[level % 2]}"]',
            *_members([x for x in nodes if unit in x.clusters], level + 1, parts, theme),
            "}",
        ]
    return [f"  {line}" for line in lines]


def _look(node: Node, theme: Theme) -> str:
    if node.form == "sign":
        return f"label={_quoted(node.sequel)}, shape=circle, fixedsize=true, width=0.3"
    fill = node.fill or theme.roles[node.role]
    label = _quoted(*(line.text for line in node_text.node_face(node).lines))
    extras = ", peripheries=2" * (node.form == "stack") + ", penwidth=3" * node.is_marked
    return f'label={label}, fillcolor="{fill}", fontcolor="{ink_on(fill)}"{extras}'


def _stub(id: str, name: str, edge: str) -> list[str]:
    return [f"  {id} [label={_quoted(name)}, shape=plain, style=solid]", f"  {edge.format(id)}"]


def _legend(diagram: Diagram, theme: Theme) -> list[str]:
    if not diagram.legend:
        return []
    rows = [(theme.paper, diagram.legend.title), *diagram.legend.entries]
    cells = "".join(
        f'<tr><td width="20" bgcolor="{colour or theme.paper}"></td><td align="left">'
        + html.escape(font_metrics.clean(words)).replace("\\", "\\\\")
        + "</td></tr>"
        for colour, words in rows
    )
    return [f'  legend [shape=plain, style=solid, label=<<table border="0">{cells}</table>>]']
