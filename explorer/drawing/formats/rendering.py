"""Gives a scene its colours, lines and text, as a display list."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from explorer.drawing import font_metrics, formulas
from explorer.drawing.diagram.model import Box, Cluster, Legend, Node
from explorer.drawing.diagram.parts import FigurePart
from explorer.drawing.formats.badges import badge
from explorer.drawing.formats.display_list import DisplayList, Layer, Pen, Shape, Stroke, TextRun
from explorer.drawing.layout import node_text
from explorer.drawing.layout.margins import EDGE, SWATCH, Margins
from explorer.drawing.layout.node_text import Line
from explorer.drawing.layout.scene import ClusterBox, Scene
from explorer.drawing.options import DrawOptions
from explorer.drawing.overlay.training import BADGES
from explorer.drawing.themes import THEMES, blended, ink_on

_MIN_LEGEND_WIDTH = 420.0
_BEND = 6.0
_FRAME_TINT = 0.22  # of the author's colour, so that the nodes stand out from their frame


def render(
    scene: Scene,
    legends: Sequence[Legend],
    parts: Mapping[Node | Cluster, FigurePart],
    options: DrawOptions,
    scale: float,
) -> DisplayList:
    """Returns the scene's display list. `scale` is in points per layout unit."""
    page = options.page
    room = page.width / scale - 2 * EDGE if page else max(scene.width, _MIN_LEGEND_WIDTH)
    margins = Margins(options.title, legends, room)
    width = room if page else max(scene.width, margins.width)
    needed = scene.height + margins.top + margins.bottom
    height = page.height / scale - 2 * EDGE if page and page.is_exact else needed
    placed = Scene(width, height, scene.is_down)
    placed.paste(scene, (width - scene.width) / 2, margins.top + (height - needed) / 2)
    renderer = _Renderer(placed, parts, options)
    layers = [*renderer.layers(), *renderer.margins(margins)]
    drawn = DisplayList(0, 0, "", 0, layers).moved(
        lambda point: ((point[0] + EDGE) * scale, (point[1] + EDGE) * scale), scale, ""
    )
    size = (round((x + 2 * EDGE) * scale, 2) for x in (width, height))
    return DisplayList(
        next(size), next(size), renderer.theme.paper, font_metrics.LINE * scale, drawn
    )


class _Renderer:
    def __init__(
        self, scene: Scene, parts: Mapping[Node | Cluster, FigurePart], options: DrawOptions
    ) -> None:
        self._scene, self._parts, self.theme = scene, parts, THEMES[options.theme]
        self._names = {node: self._name(n, node) for n, node in enumerate(scene.boxes)}

    def _name(self, number: int, node: Node) -> str:
        part = self._parts.get(node.origin or node)
        return part.id if part and not isinstance(node.origin, Cluster) else f"p{number}"

    def _data(self, item: Node | Cluster) -> tuple[dict[str, str], str]:
        if (part := self._parts.get(item)) is None:
            return {}, ""
        return {
            key: getattr(part, key) for key in ("id", "kind", "key", "module")
        }, part.description

    def layers(self) -> list[Layer]:
        scene, theme = self._scene, self.theme
        frames = [self._cluster(*item) for item in scene.frames.items()]
        layers = [x for x in frames if x.data["kind"] != "kernel"]
        for cluster, outline in scene.beams.items():
            beam = Stroke(tuple(outline), None, theme.frames[scene.depths[cluster] % 2])
            halves = (
                Stroke(tuple(x), self._frame_pen(0.7, (2, 2))) for x in (outline[:3], outline[3:])
            )
            layers.append(Layer("beam", [beam, *halves]))
        layers += (x for x in frames if x.data["kind"] == "kernel")
        for edge, route in sorted(scene.routes.items(), key=lambda item: bool(item[0].look.colour)):
            ends = self._names[edge.source], self._names[edge.target]
            pen = Pen(
                edge.look.colour or theme.line, theme.stroke * (1.6 if edge.look.colour else 1.1)
            )
            arrow = Stroke(tuple(route), pen, "", _BEND, True, ends)
            data = {"from": ends[0], "to": ends[1]}
            joined = [self._parts.get(x.origin or x) for x in (edge.source, edge.target)]
            data |= {"link": " ".join(x.id for x in joined if x)} if all(joined) else {}
            layers.append(Layer("edge", [arrow], data, formulas.as_typed(edge.text)))
        layers.append(Layer("shapes", [self._text(x.lines, x.x, x.y) for x in scene.shapes]))
        for stub in scene.stubs:
            arrow = Stroke(stub.arrow, Pen(theme.line, theme.stroke), is_arrow=True)
            runs = self._runs(stub.block.lines)
            label = Shape(stub.box, runs, theme.paper, self._frame_pen(1), 10, "stub")
            data = {"from" if stub.is_leaving else "to": self._names[stub.node]}
            layers.append(Layer("stub", [arrow, label], data))
        return layers + [self._node(*item) for item in scene.boxes.items()]

    def _frame_pen(self, weight: float, dashes: tuple[float, ...] = ()) -> Pen:
        return Pen(self.theme.frame_line, self.theme.stroke * weight, dashes)

    def _cluster(self, cluster: Cluster, frames: Sequence[ClusterBox]) -> Layer:
        theme, is_kernel = self.theme, cluster.style == "kernel"
        fill = theme.frames[self._scene.depths[cluster] % 2]
        fill = blended(cluster.colour, theme.paper, _FRAME_TINT) if cluster.colour else fill
        pen = self._frame_pen(1.3 if cluster.style == "repeat" else 0.8)
        pen = Pen(theme.accent, theme.stroke * 1.2, (5, 3)) if is_kernel else pen
        layer, name = Layer("cluster", [], *self._data(cluster)), self._parts[cluster].id
        for frame in frames:
            if frame.is_open_before or frame.is_open_after:
                layer.marks.extend(self._cut_frame(frame, fill, pen, name))
            else:
                layer.marks.append(
                    Shape(frame.box, (), fill, pen, 8, f"{cluster.style} frame", name)
                )
        ink = theme.accent if is_kernel else ""
        titles = (x for x in self._scene.titles[cluster] if x.lines)
        layer.marks.extend(self._text(x.lines, x.x, x.y, ink) for x in titles)
        return layer

    def _cut_frame(self, frame: ClusterBox, fill: str, pen: Pen, name: str) -> list[Stroke]:
        box = frame.box
        a, c = (box.x, box.y), (box.right, box.bottom)
        b, d = (box.right, box.y), (box.x, box.bottom)
        b, d = (b, d) if self._scene.is_down else (d, b)
        if frame.is_open_before and frame.is_open_after:
            return [
                Stroke((a, b, c, d), None, fill, name=name),
                *(Stroke(x, pen) for x in ((a, d), (b, c))),
            ]
        return [
            Stroke((a, d, c, b) if frame.is_open_before else (d, a, b, c), pen, fill, 9, name=name)
        ]

    def _node(self, node: Node, box: Box) -> Layer:
        theme, is_anchor = self.theme, isinstance(node.origin, Cluster)
        kind = "anchor" if is_anchor else "node" if (node.origin or node) in self._parts else "port"
        layer = Layer(kind, [], *self._data(node.origin or node))
        style = node.form if node.form in ("sign", "port") else node.role
        fill = node.fill or {**theme.roles, "sign": theme.paper, "port": theme.line}[style]
        pen = Pen(theme.line, theme.stroke * (1 if node.form == "sign" else 0.85))
        if node.is_marked and not node.fill:
            pen = Pen(theme.accent, theme.stroke + 2)
        elif node.runs_elsewhere:  # dotted, since dashes are a kernel's frame
            pen = Pen(theme.ink, theme.stroke + 0.8, (2, 2))
        radius = min(box.height / 2, 13) if node.form in ("sign", "end", "port") else 4
        shape = Shape(box, (), fill, pen, radius, style)
        if node.form == "stack":
            box = Box(box.x, box.y, box.width - node_text.STACK, box.height - node_text.STACK)
            behind = box._replace(x=box.x + node_text.STACK, y=box.y + node_text.STACK)
            layer.marks.append(replace(shape, box=behind))
        ink = ink_on(fill) if node.fill else ""
        runs = self._runs(node_text.node_block(node).lines, ink)
        inset = node_text.BADGE * len(node.badges)
        layer.marks.append(replace(shape, box=box, runs=runs, name=self._names[node], inset=inset))
        for number, kind in enumerate(node.badges):
            x = box.right - inset + node_text.BADGE * number + 3
            layer.marks.extend(badge(kind, x, box.centre[1], fill, theme))
        if node.is_marked and node.fill:  # an outline would be lost against a dark fill
            left, top, right, bottom = box.x - 4, box.y - 4, box.right + 4, box.bottom + 4
            start = (box.centre[0], top)
            ring = (start, (right, top), (right, bottom), (left, bottom), (left, top), start)
            layer.marks.append(Stroke(ring, Pen(theme.ink, theme.stroke + 1), bend=radius + 3))
        if node.form == "sign":
            (x, y), pen = box.centre, Pen(ink or theme.ink, theme.stroke * 1.3)
            arms = ((6, 0), (0, 6)) if node.second_line == "+" else ((4.5, 4.5), (4.5, -4.5))
            layer.marks.extend(Stroke(((x - a, y - b), (x + a, y + b)), pen) for a, b in arms)
        return layer

    def margins(self, margins: Margins) -> list[Layer]:
        scene, theme = self._scene, self.theme
        title: list[Any] = [
            self._text([line], (scene.width - line.width) / 2, 3 + index * line.size * 1.2)
            for index, line in enumerate(margins.title)
        ]
        legend: list[Any] = []
        for entry in margins.entries:
            x = entry.x + (scene.width - margins.legend_width) / 2
            y = entry.y + scene.height - margins.bottom
            if entry.swatch in BADGES:
                legend += badge(entry.swatch, x + SWATCH - 7, y + 8.5, theme.paper, theme)
            elif entry.swatch is not None:
                pen = Pen(theme.line, 1) if entry.swatch else Pen(theme.accent, 1, (5, 3))
                legend.append(
                    Shape(Box(x, y + 1.5, SWATCH, 14), (), entry.swatch, pen, 3, "swatch")
                )
            legend.append(self._text([entry.line], x + entry.width - entry.line.width, y))
        return [
            Layer(kind, marks) for kind, marks in (("title", title), ("legend", legend)) if marks
        ]

    def _runs(self, lines: Sequence[Line], ink: str = "") -> tuple[TextRun, ...]:
        def colour(line: Line) -> str:
            return ink or (self.theme.muted if line.is_muted else self.theme.ink)

        return tuple(
            TextRun(font_metrics.clean(x.text), x.size, x.bold, colour(x), x.width) for x in lines
        )

    def _text(self, lines: Sequence[Line], x: float, y: float, ink: str = "") -> Shape:
        box = Box(x, y, max(line.width for line in lines), len(lines) * font_metrics.LINE)
        return Shape(box, self._runs(lines, ink), is_centred=False)
