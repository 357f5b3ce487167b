"""A scene as SVG."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from explorer.drawing import font_metrics
from explorer.drawing.formats.canvas import Canvas, attributes, number
from explorer.drawing.layout import node_text
from explorer.drawing.layout.margins import EDGE, SWATCH, Margins
from explorer.drawing.layout.node_text import Line
from explorer.drawing.layout.scene import ClusterBox, Scene
from explorer.drawing.options import Page
from explorer.drawing.structure.diagram import Box, Cluster, Diagram, Node
from explorer.drawing.structure.parts import FigurePart
from explorer.drawing.themes import Theme, ink_on

_LEAST_LEGEND = 420.0


class Picture:
    """The SVG text, its size in points, and each part with its box."""

    def __init__(
        self,
        diagram: Diagram,
        scene: Scene,
        parts: Mapping[Node | Cluster, FigurePart],
        theme: Theme,
        scale: float,
        page: Page | None,
        title: str,
    ) -> None:
        self._scene, self._theme, self.parts = scene, theme, dict(parts)
        self._canvas = canvas = Canvas(scale)
        room = page.width / scale - 2 * EDGE if page else max(scene.width, _LEAST_LEGEND)
        margins = Margins(title, diagram.legend, room)
        width = room if page else max(scene.width, margins.width)
        height = scene.height + margins.top + margins.bottom
        if page and page.is_exact:
            height = page.height / scale - 2 * EDGE
        self.width, self.height = (round((x + 2 * EDGE) * scale, 2) for x in (width, height))
        size = {"width": self.width, "height": self.height}
        canvas.add("rect", class_="background", **size, fill=theme.paper)
        for index, line in enumerate(margins.title):
            canvas.write(
                line, EDGE + width / 2, EDGE + 3 + index * line.size * 1.2, theme.ink, True
            )
        spare = height - scene.height - margins.top - margins.bottom
        canvas.origin = (EDGE + (width - scene.width) / 2, EDGE + margins.top + spare / 2)
        self._draw_scene()
        canvas.origin = (EDGE + (width - margins.legend_width) / 2, EDGE + height - margins.bottom)
        if margins.entries:
            self._draw_legend(margins)
        root = attributes(
            xmlns="http://www.w3.org/2000/svg",
            width=f"{number(self.width)}pt",
            height=f"{number(self.height)}pt",
            viewBox=f"0 0 {number(self.width)} {number(self.height)}",
            font_family=font_metrics.FONTS,
            style=font_metrics.SAME_WIDTH,
        )
        self.text = "\n".join([f"<svg{root}>", *canvas.lines, "</svg>\n"])

    def _draw_scene(self) -> None:
        canvas, scene, theme = self._canvas, self._scene, self._theme
        for cluster, frames in scene.frames.items():
            with canvas.group(**self._identity("cluster", cluster, frames[0].box)):
                self._draw_cluster(cluster, frames)
        for edge, route in scene.routes.items():
            ends = {"data_from": self.parts[edge.source].id, "data_to": self.parts[edge.target].id}
            with canvas.group(edge.shape, class_="edge", **ends):
                canvas.arrow(route, theme.line, theme.stroke * 1.1)
        with canvas.group(class_="shapes"):
            for words in scene.shapes:
                self._write(words.lines, words.x, words.y)
        for stub in scene.stubs:
            end = "data_from" if stub.is_leaving else "data_to"
            with canvas.group(class_="stub", **{end: self.parts[stub.node].id}):
                canvas.arrow(stub.arrow, theme.line, theme.stroke)
                pen = canvas.pen(theme.frame_line, theme.stroke)
                canvas.rectangle(stub.box, 10, fill=theme.paper, **pen)
                self._write_inside(stub.block.lines, stub.box)
        for node, box in scene.boxes.items():
            with canvas.group(**self._identity("node", node, box)):
                self._draw_node(node, box)

    def _identity(self, name: str, item: Node | Cluster, box: Box) -> dict[str, str]:
        self.parts[item] = part = replace(self.parts[item], box=self._canvas.box(box))
        data = {f"data_{key}": getattr(part, key) for key in ("id", "kind", "key", "module")}
        return {"tip": part.description, "class_": name, **data}

    def _draw_cluster(self, cluster: Cluster, frames: Sequence[ClusterBox]) -> None:
        canvas, theme = self._canvas, self._theme
        is_kernel = cluster.style == "kernel"
        fill = theme.frames[self._scene.depths[cluster] % 2]
        pen = canvas.pen(
            theme.frame_line, theme.stroke * (1.3 if cluster.style == "repeat" else 0.8)
        )
        if is_kernel:
            pen = canvas.pen(theme.accent, theme.stroke * 1.2, is_dashed=True)
        for frame in frames:
            if frame.is_open_before or frame.is_open_after:
                self._draw_cut_frame(frame, fill, pen)
            else:
                canvas.rectangle(frame.box, 8, class_="shape", fill=fill, **pen)
        for words in self._scene.titles[cluster]:
            self._write(words.lines, words.x, words.y, theme.accent if is_kernel else "")

    def _draw_cut_frame(self, frame: ClusterBox, fill: str, pen: Mapping[str, object]) -> None:
        canvas, box = self._canvas, frame.box
        a, c = (box.x, box.y), (box.right, box.bottom)
        b, d = (box.right, box.y), (box.x, box.bottom)
        if not self._scene.is_down:
            b, d = d, b
        if frame.is_open_before and frame.is_open_after:
            canvas.rectangle(box, 0, fill=fill)
            outline = canvas.path([a, d]) + canvas.path([b, c])
        else:
            outline = canvas.path([a, d, c, b] if frame.is_open_before else [d, a, b, c], 9)
        canvas.add("path", class_="shape", d=outline, fill=fill, **pen)

    def _draw_node(self, node: Node, box: Box) -> None:
        canvas, theme = self._canvas, self._theme
        fill = node.fill or theme.roles["end" if node.form == "sign" else node.role]
        pen = canvas.pen(theme.line, theme.stroke * (1 if node.form == "sign" else 0.85))
        if node.is_marked and not node.fill:
            pen = canvas.pen(theme.accent, theme.stroke + 2)
        elif node.is_elsewhere:  # dotted, since dashes are a kernel's frame
            pen = canvas.pen(theme.ink, theme.stroke + 0.8)
            pen["stroke_dasharray"] = number(2 * canvas.scale)
        if node.form == "stack":
            box = Box(box.x, box.y, box.width - node_text.STACK, box.height - node_text.STACK)
            behind = box._replace(x=box.x + node_text.STACK, y=box.y + node_text.STACK)
            canvas.rectangle(behind, 4, fill=fill, **pen)
        radius = min(box.height / 2, 13) if node.form in ("sign", "end") else 4
        canvas.rectangle(box, radius, class_="shape", fill=fill, **pen)
        if node.is_marked and node.fill:  # an outline would be lost against a dark fill
            left, top, right, bottom = box.x - 4, box.y - 4, box.right + 4, box.bottom + 4
            start = (box.x + box.width / 2, top)
            corners = [(right, top), (right, bottom), (left, bottom), (left, top)]
            ring = canvas.path([start, *corners, start], radius + 3)
            canvas.add("path", d=ring, fill="none", **canvas.pen(theme.ink, theme.stroke + 1))
        ink = ink_on(fill) if node.fill else ""
        if node.form != "sign":
            self._write_inside(node_text.node_block(node).lines, box, ink)
            return
        x, y = box.x + box.width / 2, box.y + box.height / 2
        arms = ((6, 0), (0, 6)) if node.sequel == "+" else ((4.5, 4.5), (4.5, -4.5))
        cross = "".join(canvas.path([(x - dx, y - dy), (x + dx, y + dy)]) for dx, dy in arms)
        canvas.add("path", d=cross, fill="none", **canvas.pen(ink or theme.ink, theme.stroke * 1.3))

    def _draw_legend(self, margins: Margins) -> None:
        canvas, theme = self._canvas, self._theme
        with canvas.group(class_="legend"):
            for entry in margins.entries:
                if entry.swatch is not None:
                    pen = canvas.pen(
                        theme.line if entry.swatch else theme.accent, 1, not entry.swatch
                    )
                    box = Box(entry.x, entry.y + 1.5, SWATCH, 14)
                    canvas.rectangle(box, 3, fill=entry.swatch or "none", **pen)
                self._write([entry.line], entry.x + entry.width - entry.line.width, entry.y)

    def _write_inside(self, lines: Sequence[Line], box: Box, ink: str = "") -> None:
        top = box.y + (box.height - len(lines) * font_metrics.LINE) / 2
        self._write(lines, box.x + box.width / 2, top, ink, is_centred=True)

    def _write(
        self, lines: Sequence[Line], x: float, top: float, ink: str = "", is_centred: bool = False
    ) -> None:
        for index, line in enumerate(lines):
            colour = ink or (self._theme.muted if line.is_muted else self._theme.ink)
            self._canvas.write(line, x, top + index * font_metrics.LINE, colour, is_centred)
