"""A display list as a draw.io diagram, whose edges stay attached to a node that is moved."""

import itertools
from xml.etree import ElementTree

from explorer.drawing import font_metrics, formulas
from explorer.drawing.diagram.model import Box
from explorer.drawing.formats.display_list import DisplayList, Layer, Pen, Shape, Stroke, TextRun
from explorer.drawing.formats.svg import number
from explorer.drawing.layout.scene import Point

_LAYER = "1"  # the cell that holds all others


def to_drawio(drawn: DisplayList) -> bytes:
    document = _Document(drawn)
    for layer in drawn.layers:
        document.add(layer)
    ElementTree.indent(document.file)
    return ElementTree.tostring(document.file, encoding="utf-8")


class _Document:
    def __init__(self, drawn: DisplayList) -> None:
        self._leading, self._numbers = drawn.leading, itertools.count(2)
        self._boxes = {x.name: x.box for x in drawn.marks if isinstance(x, Shape) and x.name}
        self.file = ElementTree.Element("mxfile")
        page = ElementTree.SubElement(self.file, "diagram", id="figure", name="Figure")
        size = {"pageWidth": str(round(drawn.width)), "pageHeight": str(round(drawn.height))}
        model = ElementTree.SubElement(page, "mxGraphModel", size, background=drawn.paper, math="0")
        self._root = ElementTree.SubElement(model, "root")
        ElementTree.SubElement(self._root, "mxCell", id="0")
        ElementTree.SubElement(self._root, "mxCell", {"id": _LAYER, "parent": "0"})

    def add(self, layer: Layer) -> None:
        """Adds a layer. The marks of one node or frame are grouped, to move together."""
        main = next((x for x in layer.marks if isinstance(x, Shape) and x.name), None)
        parent, origin = _LAYER, (0.0, 0.0)
        if main and layer.marks[1:]:
            parent, origin = f"{main.name}-group", main.box[:2]
            cell = self._cell(parent, _LAYER, {"group": None}, vertex="1", connectable="0")
            _geometry(cell, main.box)
        for mark in layer.marks:
            if isinstance(mark, Shape):
                self._shape(mark, parent, origin)
            elif mark.fill:
                self._polygon(mark, parent, origin)
            else:
                self._line(mark, parent, origin)

    def _cell(
        self, id: str, parent: str, style: dict[str, object], **more: str
    ) -> ElementTree.Element:
        settings = (
            key if x is None else f"{key}={number(x) if isinstance(x, float) else x}"
            for key, x in style.items()
        )
        id = id or str(next(self._numbers))
        named = {"id": id, "parent": parent, "style": ";".join(settings)}
        return ElementTree.SubElement(self._root, "mxCell", named | more)

    def _shape(self, shape: Shape, parent: str, origin: Point) -> None:
        style = _look(shape.fill, shape.pen)
        style |= {"html": 1, "spacing": 0, "spacingRight": shape.inset}
        style |= {"rounded": 1, "absoluteArcSize": 1, "arcSize": 2 * shape.radius}
        style |= {"align": "center" if shape.is_centred else "left", "fontFamily": "Helvetica"}
        for run in shape.runs[:1]:
            style |= {"fontSize": run.size, "fontColor": run.colour}
        text = "".join(map(self._run, shape.runs))
        cell = self._cell(shape.name, parent, style, vertex="1", value=text)
        _geometry(cell, shape.box._replace(x=shape.box.x - origin[0], y=shape.box.y - origin[1]))

    def _run(self, run: TextRun) -> str:
        look = f"font-size:{number(run.size)}px;line-height:{number(self._leading)}px"
        look += f";color:{run.colour}" + ";font-weight:bold" * run.is_bold
        return f'<div style="{look}">{formulas.as_html(run.text)}</div>'

    def _polygon(self, stroke: Stroke, parent: str, origin: Point) -> None:
        box = Box.around(stroke.corners)
        corners = [[round(x, 4) for x in _within(box, point)] for point in stroke.corners]
        style = _look(stroke.fill, stroke.pen) | {"shape": "mxgraph.basic.polygon"}
        style["polyline"] = int(stroke.pen is not None)  # a frame that is cut stays open
        cell = self._cell("", parent, style | {"polyCoords": corners}, vertex="1", connectable="0")
        _geometry(cell, box._replace(x=box.x - origin[0], y=box.y - origin[1]))

    def _line(self, stroke: Stroke, parent: str, origin: Point) -> None:
        corners, ends = stroke.corners, {}
        style = _look("", stroke.pen)
        style |= {"rounded": int(stroke.bend > 0), "arcSize": 2 * stroke.bend}
        style |= {"endArrow": "block" if stroke.is_arrow else "none", "endFill": 1}
        style |= {"endSize": 4 * self._leading / font_metrics.LINE}
        if all(stroke.ends):
            style["edgeStyle"] = "orthogonalEdgeStyle"
        sides = ("source", "exit", corners[0]), ("target", "entry", corners[-1])
        for name, (end, door, point) in zip(stroke.ends, sides, strict=True):
            if name:
                x, y = (round(share, 4) for share in _within(self._boxes[name], point))
                style |= {f"{door}X": str(x), f"{door}Y": str(y), f"{door}Perimeter": 0}
                ends[end] = name
        cell = self._cell("", parent, style, edge="1", **ends)
        geometry = ElementTree.SubElement(cell, "mxGeometry", {"relative": "1", "as": "geometry"})
        first, *bends, last = (
            {"x": number(x - origin[0]), "y": number(y - origin[1])} for x, y in corners
        )
        ElementTree.SubElement(geometry, "mxPoint", first | {"as": "sourcePoint"})
        ElementTree.SubElement(geometry, "mxPoint", last | {"as": "targetPoint"})
        points = ElementTree.SubElement(geometry, "Array", {"as": "points"})
        for bend in bends:
            ElementTree.SubElement(points, "mxPoint", bend)


def _look(fill: str, pen: Pen | None) -> dict[str, object]:
    look: dict[str, object] = {"fillColor": fill or "none", "strokeColor": "none"}
    if pen:
        dashed = int(bool(pen.dashes))
        look |= {"strokeColor": pen.colour, "strokeWidth": pen.width, "dashed": dashed}
    return look


def _geometry(cell: ElementTree.Element, box: Box) -> None:
    place = {name: number(x) for name, x in box._asdict().items()}
    ElementTree.SubElement(cell, "mxGeometry", place | {"as": "geometry"})


def _within(box: Box, point: Point) -> Point:
    """Returns the point as fractions of the box's width and height."""
    return (point[0] - box.x) / (box.width or 1), (point[1] - box.y) / (box.height or 1)
