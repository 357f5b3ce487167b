"""The position of every part of a diagram on the page, in layout units."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from explorer.drawing import font_metrics
from explorer.drawing.diagram.model import Box, Cluster, Edge, Node
from explorer.drawing.layout.node_text import Line, TextBlock

Point = tuple[float, float]


@dataclass(frozen=True)
class PlacedText:
    """Lines of text, from the top left corner of the room that they take."""

    lines: tuple[Line, ...]
    x: float
    y: float


@dataclass(frozen=True)
class Stub:
    """The labelled oval that stands for one end of a long edge."""

    node: Node
    is_leaving: bool
    block: TextBlock
    box: Box
    arrow: tuple[Point, Point]


@dataclass(frozen=True)
class ClusterBox:
    """A cluster's part of one strip. It is open where the cluster goes on in another."""

    box: Box
    is_open_before: bool
    is_open_after: bool


@dataclass
class Scene:
    width: float
    height: float
    is_down: bool
    boxes: dict[Node, Box] = field(default_factory=dict)
    frames: dict[Cluster, list[ClusterBox]] = field(default_factory=dict)
    depths: dict[Cluster, int] = field(default_factory=dict)
    titles: dict[Cluster, list[PlacedText]] = field(default_factory=dict)
    routes: dict[Edge, list[Point]] = field(default_factory=dict)
    shapes: list[PlacedText] = field(default_factory=list)
    stubs: list[Stub] = field(default_factory=list)
    # For each callout, the outline of the beam from its closed node to its frame.
    beams: dict[Cluster, list[Point]] = field(default_factory=dict)

    def paste(self, other: Scene, x: float, y: float, is_flipped: bool = False) -> None:
        """Copies another scene in with its top left corner here, perhaps flipped to flow up."""

        def point(old: Point) -> Point:
            return x + old[0], y + (other.height - old[1] if is_flipped else old[1])

        def box(old: Box) -> Box:
            return Box(*point((old.x, old.bottom if is_flipped else old.y)), old.width, old.height)

        def words(old: PlacedText) -> PlacedText:
            return PlacedText(
                old.lines, *box(Box(old.x, old.y, 0, len(old.lines) * font_metrics.LINE))[:2]
            )

        def frame(old: ClusterBox) -> ClusterBox:
            ends = old.is_open_before, old.is_open_after
            return ClusterBox(box(old.box), *(ends[::-1] if is_flipped else ends))

        self.boxes |= {node: box(old) for node, old in other.boxes.items()}
        self.frames |= {key: list(map(frame, old)) for key, old in other.frames.items()}
        self.depths |= other.depths
        self.titles |= {key: list(map(words, old)) for key, old in other.titles.items()}
        self.routes |= {edge: list(map(point, old)) for edge, old in other.routes.items()}
        self.beams |= {key: list(map(point, old)) for key, old in other.beams.items()}
        self.shapes += map(words, other.shapes)
        for stub in other.stubs:
            start, end = map(point, stub.arrow)
            self.stubs.append(replace(stub, box=box(stub.box), arrow=(start, end)))


@dataclass(frozen=True)
class Arrangement:
    """A candidate layout. Many are compared, so its scene is built only on demand."""

    width: float
    height: float
    penalty: float  # for what is cut, wrapped or drawn as a stub
    scene: Callable[[], Scene]
