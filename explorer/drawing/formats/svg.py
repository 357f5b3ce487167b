"""A display list as SVG. Only plain shapes and text are used, which every program draws alike."""

import math
from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape

from explorer.drawing import font_metrics, formulas
from explorer.drawing.formats.display_list import DisplayList, Pen, Shape, Stroke, TextRun
from explorer.drawing.layout.scene import Point

_HEAD_LENGTH, _HEAD_WIDTH = 7.5, 6.5  # in layout units


def to_svg(drawn: DisplayList) -> str:
    width, height = number(drawn.width), number(drawn.height)
    root = _attributes(
        xmlns="http://www.w3.org/2000/svg",
        width=f"{width}pt",
        height=f"{height}pt",
        viewBox=f"0 0 {width} {height}",
        font_family=font_metrics.FONTS,
        style=font_metrics.SAME_WIDTH,
    )
    paper = _attributes(class_="background", width=width, height=height, fill=drawn.paper)
    lines = [f"<svg{root}>", f"<rect{paper}/>"]
    for layer in drawn.layers:
        data = {f"data_{key}": value for key, value in layer.data.items()}
        lines.append(f"<g{_attributes(class_=layer.kind, **data)}>")
        if layer.tip:
            tip = "\n".join(map(font_metrics.clean, layer.tip.split("\n")))
            lines.append(f"<title>{escape(tip)}</title>")
        for mark in layer.marks:
            lines += (_shape if isinstance(mark, Shape) else _stroke)(mark, drawn.leading)  # type: ignore[arg-type]
        lines.append("</g>")
    return "\n".join([*lines, "</svg>\n"])


def number(value: float) -> str:
    return f"{round(value, 2) + 0:.2f}".rstrip("0").rstrip(".")


def _attributes(**named: object) -> str:
    """Formats XML attributes: floats are rounded, None is left out, and _ becomes a hyphen."""
    written = (
        (name.strip("_").replace("_", "-"), number(x) if isinstance(x, float) else str(x))
        for name, x in named.items()
        if x is not None
    )
    quotes = {'"': "&quot;"}
    return "".join(f' {name}="{escape(font_metrics.clean(x), quotes)}"' for name, x in written)


def _look(fill: str, pen: Pen | None, name: str) -> str:
    look = _attributes(class_="shape" if name else None, fill=fill or "none")
    if pen is None:
        return look
    dashes = " ".join(map(number, pen.dashes)) or None
    return look + _attributes(stroke=pen.colour, stroke_width=pen.width, stroke_dasharray=dashes)


def _shape(shape: Shape, leading: float) -> Iterator[str]:
    box = shape.box
    if shape.pen:
        place = _attributes(**box._asdict(), rx=shape.radius)
        yield f"<rect{_look(shape.fill, shape.pen, shape.name)}{place}/>"
    overhangs = [font_metrics.overhang(run.text, run.size) for run in shape.runs]
    top = box.centre[1] - sum(map(sum, overhangs)) / 2
    for index, (run, (above, below)) in enumerate(zip(shape.runs, overhangs, strict=True)):
        x = box.centre[0] - shape.inset / 2 if shape.is_centred else box.x
        y = top + above + (index - (len(shape.runs) - 1) / 2) * leading + run.size * 0.35
        top += above + below
        if formulas.OPEN in run.text:
            yield from _with_formulas(run, x - run.width / 2 * shape.is_centred, y)
        else:
            yield _text(run, run.text, x, y, shape.is_centred)


def _text(run: TextRun, text: str, x: float, y: float, is_centred: bool) -> str:
    style = _attributes(
        x=x,
        y=y,
        font_size=math.ceil(round(run.size * 100, 4)) / 100,
        font_weight="bold" if run.is_bold else None,
        font_family=font_metrics.WIDE_FONTS if font_metrics.is_wide(text) else None,
        text_anchor="middle" if is_centred else None,
        fill=run.colour,
    )
    return f"<text{style}>{escape(text)}</text>"


def _with_formulas(run: TextRun, x: float, y: float) -> Iterator[str]:
    """Yields a line's text and formulas. Those are outlines, as a reader may have no math font."""
    for piece, is_formula in formulas.pieces(run.text):
        if is_formula:
            outline = formulas.outline(piece)
            commands = (
                name + " ".join(number((x, y)[n % 2] + em * run.size) for n, em in enumerate(ems))
                for name, ems in outline.segments
            )
            spoken = "".join(
                span.text for span in formulas.spans(formulas.OPEN + piece + formulas.CLOSE)
            )
            look = _attributes(
                class_="math", aria_label=spoken, fill=run.colour, d="".join(commands)
            )
            yield f"<path{look}/>"
            x += outline.width * run.size
        else:
            indent = font_metrics.width(piece[: len(piece) - len(piece.lstrip())], run.size)
            yield from [_text(run, piece.strip(), x + indent, y, False)] if piece.strip() else ()
            x += font_metrics.width(piece, run.size, run.is_bold)


def _stroke(stroke: Stroke, leading: float) -> Iterator[str]:
    points, unit = stroke.corners, leading / font_metrics.LINE
    before, tip = points[-2:]
    shaft = [*points[:-1], _towards(tip, before, 2 * unit)] if stroke.is_arrow else points
    yield f'<path{_look(stroke.fill, stroke.pen, stroke.name)} d="{_path(shaft, stroke.bend)}"/>'
    if stroke.is_arrow and stroke.pen:
        base = _towards(tip, before, _HEAD_LENGTH * max(unit, stroke.pen.width / 1.5))
        ratio = _HEAD_WIDTH / _HEAD_LENGTH / 2
        dx, dy = (tip[1] - base[1]) * ratio, (base[0] - tip[0]) * ratio
        corners = map(_pair, (tip, (base[0] + dx, base[1] + dy), (base[0] - dx, base[1] - dy)))
        yield f"<polygon{_attributes(points=' '.join(corners), fill=stroke.pen.colour)}/>"


def _path(points: Sequence[Point], bend: float) -> str:
    """Returns SVG path data through the points, with rounded corners."""
    commands = [f"M{_pair(points[0])}"]
    for before, corner, after in zip(points, points[1:], points[2:], strict=False):
        radius = min(bend, math.dist(before, corner) / 2, math.dist(corner, after) / 2)
        start, end = _towards(corner, before, radius), _towards(corner, after, radius)
        commands.append(f"L{_pair(start)}Q{_pair(corner)} {_pair(end)}")
    return "".join([*commands, f"L{_pair(points[-1])}"])


def _pair(point: Point) -> str:
    return ",".join(number(float(x)) for x in point)


def _towards(start: Point, end: Point, distance: float) -> Point:
    share = distance / (math.dist(start, end) or 1)
    return start[0] + (end[0] - start[0]) * share, start[1] + (end[1] - start[1]) * share
