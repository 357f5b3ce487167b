"""Reads a figure back from its SVG, with each text's size taken from a real rendering."""

import functools
import io
import itertools
import re
import runpy
import xml.etree.ElementTree as ET
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape, quoteattr

import networkx
import vl_convert
from PIL import Image

import explorer

SVG = "{http://www.w3.org/2000/svg}"
GALLERY = Path(__file__).parents[2] / "docs" / "gallery"
MODELS = runpy.run_path(str(GALLERY / "models.py"))["MODELS"]
MODELS |= runpy.run_path(str(GALLERY / "architectures.py"))["ARCHITECTURES"]
_SLACK = 0.3


@functools.cache
def traced(name):
    """One of the gallery's models."""
    return explorer.trace(*MODELS[name]())


class Area(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def meets(self, other):
        across = min(self.right, other.right) - max(self.left, other.left)
        down = min(self.bottom, other.bottom) - max(self.top, other.top)
        return across > _SLACK and down > _SLACK

    def holds(self, other):
        return all(
            a <= b + _SLACK for a, b in zip(self[:2] + other[2:], other[:2] + self[2:], strict=True)
        )


@functools.cache
def _ink(words, weight, family):
    """In ems, from the start of the baseline; and the advance."""
    size, boxes = 40, []
    for anchor, x in (("start", size), ("end", size * (len(words) + 2))):
        svg = (
            f'<svg xmlns="{SVG[1:-1]}" width="{size * (len(words) + 3)}" height="{2 * size}">'
            f'<text x="{x}" y="{1.4 * size}" font-size="{size}" font-weight="{weight}" '
            f'text-anchor="{anchor}" font-family={quoteattr(family)}>{escape(words)}</text></svg>'
        )
        left, top, right, bottom = Image.open(io.BytesIO(vl_convert.svg_to_png(svg))).getbbox()
        boxes.append(
            Area((left - x) / size, top / size - 1.4, (right - x) / size, bottom / size - 1.4)
        )
    return boxes[0], boxes[0].left - boxes[1].left


def _points(path):
    """The corners of each polyline. A rounded corner is written as a curve around its corner."""
    corners = re.sub(r"L[^LQM]*Q(\S+) [^LQM]*", r"L\1", path.get("d"))
    return [
        [tuple(map(float, pair.split(","))) for pair in line.split("L")]
        for line in corners.split("M")[1:]
    ]


def _area(shape):
    if shape.tag == SVG + "rect":
        x, y, width, height = (float(shape.get(name)) for name in ("x", "y", "width", "height"))
        return Area(x, y, x + width, y + height)
    xs, ys = zip(*itertools.chain(*_points(shape)), strict=True)
    return Area(min(xs), min(ys), max(xs), max(ys))


def _strokes(path):
    for line in _points(path):
        for a, b in itertools.pairwise(line):
            (left, right), (top, bottom) = sorted((a[0], b[0])), sorted((a[1], b[1]))
            yield Area(left - 0.2, top - 0.2, right + 0.2, bottom + 0.2)


class Picture:
    def __init__(self, figure):
        self.figure, self.root = figure, ET.fromstring(figure.to_svg())
        self.texts = [text.text for text in self.root.iter(SVG + "text")]
        self.least_font = min(float(x.get("font-size")) for x in self.root.iter(SVG + "text"))

    def groups(self, name):
        return [group for group in self.root.iter(SVG + "g") if group.get("class") == name]

    def lines(self, name="node"):
        return [[text.text for text in x.iter(SVG + "text")] for x in self.groups(name)]

    def node(self, line):
        """The lines of the one node that has this line."""
        [lines] = [lines for lines in self.lines() if line in lines]
        return lines

    def flow(self):
        """By node id, with an edge for each arrow and for each pair of stubs."""
        flow = networkx.DiGraph((x.get("data-from"), x.get("data-to")) for x in self.groups("edge"))
        flow.add_nodes_from(node.id for node in self.figure.nodes)
        sources = {node.label: node.id for node in self.figure.nodes if node.kind == "input"}
        stubs = list(zip(self.groups("stub"), self.lines("stub"), strict=True))
        leaving = [(words[0], x.get("data-from")) for x, words in stubs if x.get("data-from")]
        sources = [*sources.items(), *leaving]  # each callout has letters of its own
        for stub, words in stubs:
            for name in ", ".join(words).split(", ") if stub.get("data-to") else ():
                found = [id for known, id in sources if known == name.removeprefix("last ")]
                flow.add_edges_from((id, stub.get("data-to")) for id in found or ["port"])
        return flow

    def _is_apart(self, node):
        """Whether the node is in a callout, which stands outside the frames around its anchor."""
        ids = {anchor.get("data-id") for anchor in self.groups("anchor")}
        [ops] = [set(x.ops) for x in self.figure.nodes if x.id == node.get("data-id")]
        return any(ops <= set(x.ops) for x in self.figure.clusters if x.id in ids)

    def missing_edges(self):
        """Those of the figure that are not drawn, either whole or by way of a callout's port."""
        flow = self.flow()

        def is_port(name):
            return name.startswith("p")

        return [
            edge
            for edge in self.figure.edges
            if not flow.has_edge(edge.source, edge.target)
            if not any(map(is_port, flow.successors(edge.source)))
            or not any(map(is_port, flow.predecessors(edge.target)))
        ]

    def crossings(self):
        """The number of places at which edges from different nodes cross."""
        strokes = [(x, s) for x in self.groups("edge") for s in _strokes(x.find(SVG + "path"))]
        pairs = itertools.combinations(strokes, 2)
        return sum(
            x.get("data-from") != y.get("data-from") and a.meets(b) for (x, a), (y, b) in pairs
        )

    def _text_area(self, text):
        family = text.get("font-family", self.root.get("font-family"))
        ink, advance = _ink(text.text, text.get("font-weight", "normal"), family)
        x, y, size = (float(text.get(name)) for name in ("x", "y", "font-size"))
        x -= advance * size / 2 * (text.get("text-anchor") == "middle")
        return Area(*(origin + size * em for origin, em in zip((x, y, x, y), ink, strict=True)))

    def faults(self):
        """Whatever overlaps or is clipped."""
        page = Area(*map(float, self.root.get("viewBox").split()))
        texts = {text: self._text_area(text) for text in self.root.iter(SVG + "text")}
        solid = (x for name in ("node", "anchor", "port", "stub") for x in self.groups(name))
        boxes = {x: _area(x.findall(SVG + "rect")[-1]) for x in solid}
        frames = {
            x: [_area(y) for y in x if y.get("class") == "shape"] for x in self.groups("cluster")
        }
        strokes = [(x, s) for x in self.groups("edge") for s in _strokes(x.find(SVG + "path"))]
        named = [(text.text, area) for text, area in texts.items()]
        solids = [("".join(box.itertext()).split(), area) for box, area in boxes.items()]
        borders = [area for areas in frames.values() for area in areas]
        for name, area in named + solids + [("line", x) for x in borders + [s for _, s in strokes]]:
            if not page.holds(area):
                yield f"{name} is clipped"
        for things in (named, solids):
            for (first, a), (second, b) in itertools.combinations(things, 2):
                if a.meets(b):
                    yield f"{first} overlaps {second}"
        for box, area in boxes.items():
            for text, ink in texts.items():
                if not area.holds(ink) if text in list(box) else area.meets(ink):
                    yield f"{text.text} crosses a box"
        for name, area in named + solids:
            if any(area.meets(stroke) for _, stroke in strokes):
                yield f"an edge runs through {name}"
            if any(area.meets(frame) and not frame.holds(area) for frame in borders):
                yield f"a frame runs through {name}"
        for a, b in itertools.combinations(borders, 2):
            if a.meets(b) and not (a.holds(b) or b.holds(a)):
                yield "two frames cross"
        held = {part.id: set(part.ops) for part in (*self.figure.nodes, *self.figure.clusters)}
        for cluster, areas in frames.items():
            for node in self.groups("node"):
                ops = held[node.get("data-id")]
                is_member = ops <= held[cluster.get("data-id")]
                is_inside = any(area.holds(boxes[node]) for area in areas)
                if ops and is_member != is_inside and not (is_member and self._is_apart(node)):
                    yield f"{node.get('data-id')} is on the wrong side of {cluster.get('data-id')}"
        for (first, a), (second, b) in itertools.combinations(strokes, 2):
            shared = max(min(a[i + 2], b[i + 2]) - max(a[i], b[i]) for i in (0, 1))
            if first.get("data-from") != second.get("data-from") and a.meets(b) and shared > 2:
                yield f"edges of {first.get('data-from')} and {second.get('data-from')} run as one"
