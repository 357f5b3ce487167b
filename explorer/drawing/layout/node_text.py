"""The lines of text on a node, a stub and a cluster's title, and the room that they take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from explorer.drawing import font_metrics, formulas
from explorer.drawing.diagram.model import Cluster, Node
from explorer.drawing.font_metrics import SMALL

SIGN = 22.0  # the diameter of a round + or × node
PORT_DOT = 6.0
BADGE = 15.0  # the room for a mark of frozen or trainable weights
STACK = 4.0  # by which the card behind a repeated block sticks out
_LABEL_WIDTH = 210
_NAME_WIDTH = 300
_OUTPUT_WIDTH = 130  # an output often stands beside the flow, and widens it
_TITLE_WIDTH = 150


class Line(NamedTuple):
    text: str
    size: float = SMALL
    bold: bool = False
    is_muted: bool = False

    @property
    def width(self) -> float:
        return font_metrics.width(self.text, self.size, self.bold)

    @property
    def height(self) -> float:
        return font_metrics.LINE + sum(font_metrics.overhang(self.text, self.size))


@dataclass(frozen=True)
class TextBlock:
    lines: tuple[Line, ...]
    width: float
    height: float


def _block(lines: Sequence[Line], margin_x: float, margin_y: float) -> TextBlock:
    width = max((line.width for line in lines), default=0) + 2 * margin_x
    return TextBlock(tuple(lines), width, sum(line.height for line in lines) + 2 * margin_y)


def _lines(words: str, limit: float, style: Line) -> list[Line]:
    parts = font_metrics.wrapped(words, limit, style.size, style.bold) if words else []
    return [style._replace(text=part) for part in parts]


def _in_two_lines(name: str) -> str:
    """Breaks a long name at the underscore or the space that is nearest its middle."""
    places = [n + 1 for n, char in enumerate(name[:-1]) if char in "_ "]
    if font_metrics.width(name) <= _TITLE_WIDTH or not places or formulas.OPEN in name:
        return name
    place = min(places, key=lambda n: abs(2 * n - len(name)))
    return name[:place] + formulas.LINE_BREAK + name[place:]


def node_block(node: Node) -> TextBlock:
    if node.form == "sign":
        return TextBlock((), SIGN, SIGN)
    if node.form == "port":
        return TextBlock((), PORT_DOT, PORT_DOT)
    limit = {"input": _NAME_WIDTH, "output": _OUTPUT_WIDTH}.get(node.vertices[0].kind, _LABEL_WIDTH)
    label, vertex = node.label, node.vertices[0]
    if vertex.kind == "input" and (vertex.is_learned or not vertex.inputs) and not node.is_labelled:
        label = _in_two_lines(label)  # it is beside the flow, where room is scarce
    lines = _lines(label, limit, Line("", font_metrics.LARGE, node.role == "block"))
    lines += _lines(node.second_line, _LABEL_WIDTH, Line(""))
    for caption in node.captions:
        is_path = caption.isascii() and "." in caption
        lines += _lines(caption, _LABEL_WIDTH if is_path else _NAME_WIDTH, Line("", is_muted=True))
    for note in node.notes:
        lines += _lines(note, _LABEL_WIDTH, Line("", bold=True))
    extra = STACK / 2 if node.form == "stack" else 0
    block = _block(lines, (13 if node.form == "end" else 9) + extra, 4 + extra)
    return replace(block, width=block.width + BADGE * len(node.badges))


def stub_block(names: Sequence[str]) -> TextBlock:
    limit = max(60, *map(font_metrics.width, names)) + 5
    lines = [names[0]]
    for name in names[1:]:
        longer = f"{lines[-1]}, {name}"
        lines[-1:] = [longer] if font_metrics.width(longer) <= limit else [lines[-1], name]
    return _block([Line(line) for line in lines], 6, 1.5)


def title_blocks(cluster: Cluster, on_one_line: bool) -> tuple[TextBlock, TextBlock]:
    """Returns the label and the detail. In a column they flank the edge that enters."""
    limit = 10_000 if on_one_line else _TITLE_WIDTH
    is_phrase = cluster.label.count(" ") > 1  # whose count stays with its last word
    words = cluster.label.replace(" ×", "\xa0×") if is_phrase else cluster.label
    label = _lines(words, limit, Line("", bold=True))
    label = [line._replace(text=line.text.replace("\xa0×", " ×")) for line in label]
    detail = _lines(cluster.detail, limit, Line("", is_muted=True))
    return _block(label, 0, 0), _block(detail, 0, 0)
