"""A display list as one slide of native shapes and text, with connectors attached to them."""

import io
import itertools
from typing import Any

from pptx import Presentation
from pptx.dml.color import RGBColor
from pptx.enum.dml import MSO_LINE
from pptx.enum.shapes import MSO_CONNECTOR, MSO_SHAPE
from pptx.enum.text import MSO_ANCHOR, PP_ALIGN
from pptx.oxml import parse_xml
from pptx.oxml.ns import nsdecls, qn
from pptx.util import Pt

from explorer.drawing import formulas
from explorer.drawing.formats.display_list import DisplayList, Pen, Shape, Stroke
from explorer.drawing.layout.scene import Point
from explorer.errors import ExplorerError

_SIDES = (72, 4032)  # the minimum and maximum side of a slide, in points
_BLANK_LAYOUT = 6
_BASELINES = {1: "30000", -1: "-25000"}  # thousandths of a percent, as PowerPoint itself sets them


def to_pptx(drawn: DisplayList) -> bytes:
    if max(drawn.width, drawn.height) > _SIDES[1]:
        raise ExplorerError(
            f"The figure is {drawn.width:.0f}×{drawn.height:.0f} pt, and a slide has at most "
            f'{_SIDES[1]} pt a side. Draw it with fit="slide".'
        )
    deck = Presentation()
    deck.slide_width, deck.slide_height = (
        Pt(max(x, _SIDES[0])) for x in (drawn.width, drawn.height)
    )
    slide = deck.slides.add_slide(deck.slide_layouts[_BLANK_LAYOUT])
    _fill(slide.background, drawn.paper)
    named = {}
    # A connector names its shapes, so it comes after them.
    for mark in sorted(drawn.marks, key=lambda mark: isinstance(mark, Stroke) and mark.is_arrow):
        if isinstance(mark, Shape):
            named[mark.name] = _shape(slide.shapes, mark, drawn.leading)
        elif mark.is_arrow:
            _connector(slide.shapes, mark, [named[x] if x else None for x in mark.ends])
        else:
            _outline(slide.shapes, mark)
    file = io.BytesIO()
    deck.save(file)
    return file.getvalue()


def _fill(thing: Any, colour: str) -> None:
    if colour:
        thing.fill.solid()
        thing.fill.fore_color.rgb = RGBColor.from_string(colour[1:])
    else:
        thing.fill.background()


def _line(thing: Any, pen: Pen | None) -> None:
    """Sets the outline, and removes the theme's style, which would add a shadow and colours."""
    for style in thing.element.findall(qn("p:style")):
        thing.element.remove(style)
    _fill(thing.line, pen.colour if pen else "")
    if pen:
        thing.line.width = Pt(pen.width)
        thing.line.dash_style = MSO_LINE.DASH if pen.dashes else MSO_LINE.SOLID


def _shape(shapes: Any, shape: Shape, leading: float) -> Any:
    box = shape.box
    if shape.pen:
        made = shapes.add_shape(MSO_SHAPE.ROUNDED_RECTANGLE, *map(Pt, box))
        made.adjustments[0] = min(0.5, shape.radius / min(box.width, box.height))
        _fill(made, shape.fill)
        _line(made, shape.pen)
    else:
        made = shapes.add_textbox(*map(Pt, box))
    made.name = formulas.as_typed(shape.runs[0].text) if shape.runs else shape.style
    frame = made.text_frame
    frame.word_wrap, frame.vertical_anchor = False, MSO_ANCHOR.MIDDLE
    frame.margin_left = frame.margin_top = frame.margin_bottom = 0
    frame.margin_right = Pt(shape.inset)
    for index, run in enumerate(shape.runs):
        paragraph = frame.add_paragraph() if index else frame.paragraphs[0]
        paragraph.alignment = PP_ALIGN.CENTER if shape.is_centred else PP_ALIGN.LEFT
        paragraph.line_spacing = Pt(leading)
        for span in formulas.spans(run.text):
            written = paragraph.add_run()
            written.text, font = span.text, written.font
            font.name, font.size, font.bold = "Arial", Pt(max(1, run.size + 0.005)), run.is_bold
            font.color.rgb, font.italic = RGBColor.from_string(run.colour[1:]), span.is_italic
            if span.level:
                written._r.get_or_add_rPr().set("baseline", _BASELINES[span.level])
    return made


def _outline(shapes: Any, stroke: Stroke) -> None:
    first, *rest = ((Pt(x), Pt(y)) for x, y in stroke.corners)
    made = shapes.build_freeform(*first).add_line_segments(rest, close=False).convert_to_shape()
    _fill(made, stroke.fill)
    _line(made, stroke.pen)


def _connector(shapes: Any, stroke: Stroke, ends: list[Any]) -> None:
    """Adds an edge. One with several bends is a chain of straight connectors, because LibreOffice
    would reroute a bent one through the nodes."""
    points = stroke.corners
    pieces = [points] if len(points) == 3 else list(map(list, itertools.pairwise(points)))
    for piece in pieces:
        is_last = piece is pieces[-1]
        kind = MSO_CONNECTOR.ELBOW if len(piece) > 2 else MSO_CONNECTOR.STRAIGHT
        made = shapes.add_connector(kind, *map(Pt, (*piece[0], *piece[-1])))
        _line(made, stroke.pen)
        if len(piece) > 2:
            _bend(made, piece)
        joints = made.element.find(f".//{qn('p:cNvCxnSpPr')}")
        attached = (
            ("stCxn", ends[0], piece[:2], piece is pieces[0]),
            ("endCxn", ends[1], piece[:-3:-1], is_last),
        )
        for tag, shape, way, is_end in attached:
            if shape is not None and is_end:
                joints.append(_element(tag, f'id="{shape.shape_id}" idx="{_site(*way)}"'))
        if is_last:
            made.element.find(f".//{qn('a:ln')}").append(_element("tailEnd", 'type="triangle"'))


def _site(point: Point, towards: Point) -> int:
    """Returns a rectangle's connection site. They count anticlockwise from the top."""
    dx, dy = towards[0] - point[0], towards[1] - point[1]
    return (2 if dy > 0 else 0) if abs(dy) > abs(dx) else (3 if dx > 0 else 1)


def _bend(connector: Any, points: list[Point]) -> None:
    """Orients an elbow connector. It starts rightwards, so a vertical start is rotated by 90°."""
    (x, y), (to_x, to_y) = points[0], points[-1]
    is_turned = abs(points[1][1] - y) > abs(points[1][0] - x)
    size = (to_y - y, x - to_x) if is_turned else (to_x - x, to_y - y)
    connector.width, connector.height = (Pt(abs(side)) for side in size)
    connector.left = Pt((x + to_x - abs(size[0])) / 2)
    connector.top = Pt((y + to_y - abs(size[1])) / 2)
    frame = connector.element.spPr.xfrm
    frame.rot, frame.flipH, frame.flipV = 90 if is_turned else 0, size[0] < 0, size[1] < 0
    connector.element.spPr.find(qn("a:prstGeom")).set("prst", "bentConnector2")


def _element(tag: str, attributes: str) -> Any:
    return parse_xml(f"<a:{tag} {nsdecls('a')} {attributes}/>")
