"""A figure's content before layout: nodes, the edges between them, and clusters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from explorer.drawing.structure.vertices import Vertex, ViewChain
from explorer.graph import Value


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float

    @classmethod
    def around(cls, points: Iterable[tuple[float, float]]) -> Box:
        xs, ys = zip(*points, strict=True)
        return cls(min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))

    @property
    def right(self) -> float:
        return self.x + self.width

    @property
    def bottom(self) -> float:
        return self.y + self.height

    @property
    def centre(self) -> tuple[float, float]:
        return self.x + self.width / 2, self.y + self.height / 2


@dataclass(frozen=True)
class Look:
    """The author's style for an edge, or for the oval at which an edge enters a callout."""

    label: str = ""
    colour: str = ""
    is_hidden: bool = False


class PassedArgument(NamedTuple):
    """The argument in which a module gets a tensor."""

    name: str
    item: str = ""  # such as "[0]", if the argument is a tuple, a list or a dict
    look: Look = Look()


@dataclass(eq=False)
class Cluster:
    """A frame around nodes: an open module, a phase of training, or a kernel."""

    label: str
    detail: str = ""
    key: str = ""
    module: str = ""
    style: str = "module"  # or "repeat", "kernel"
    closed: Node | None = None  # the node that stands for it on the main path, if it is a callout
    arguments: Mapping[Value, PassedArgument] = field(default_factory=dict)
    paths: tuple[str, ...] = ()  # the addresses of its copies
    colour: str = ""  # the author's
    is_called_out: bool | None = None  # None leaves it to the layout


@dataclass(eq=False)
class Node:
    label: str
    vertices: list[Vertex]
    clusters: tuple[Cluster, ...]  # outermost first
    role: str = "op"  # picks its colour from `Theme.roles`
    form: str = "box"  # or "sign", "end" (an input or an output), "block", "stack", "port"
    second_line: str = ""  # a second line of the label
    captions: list[str] = field(default_factory=list)
    name: str = ""  # short, for the stubs of its edges
    key: str = ""  # its name in `expand=`, if it is a closed group
    module: str = ""
    notes: list[str] = field(default_factory=list)  # what the overlays say of it
    fill: str = ""  # the overlay's colour, or the author's
    colour: str = ""  # the author's
    # Its counterpart in the whole diagram, if it is in a panel.
    origin: Node | Cluster | None = None
    is_labelled: bool = False  # by the author
    is_marked: bool = False
    runs_elsewhere: bool = False  # some of its ops run on the host or in a custom kernel
    paths: tuple[str, ...] = ()  # the addresses of all that it stands for
    badges: tuple[str, ...] = ()  # "frozen", "trainable" or both, for its weights

    @property
    def phase(self) -> str:
        return self.vertices[0].origin.phase


@dataclass(eq=False)
class Edge:
    source: Node
    target: Node
    shape: str  # of the tensor that it carries
    is_residual: bool = False
    tensor: object = None  # equal for the edges that carry the same one
    views: Iterable[ViewChain] = ()  # of that tensor, the latest first
    look: Look = Look()
    at_frames: Mapping[str, str] = field(default_factory=dict)  # its shape at each module's frame

    @property
    def text(self) -> str:
        return ", ".join(filter(None, (self.look.label, self.shape)))


@dataclass(frozen=True)
class Legend:
    title: str
    # A swatch (a colour, a badge, or "" for a kernel) and its meaning.
    entries: tuple[tuple[str, str], ...]


@dataclass(eq=False)
class Diagram:
    nodes: list[Node]  # each after its sources
    edges: list[Edge]
    carries: list[Edge] = field(default_factory=list)  # from one copy of a block to the next
    legends: list[Legend] = field(default_factory=list)

    @property
    def clusters(self) -> list[Cluster]:
        """All clusters, outer ones before those inside them."""
        return list({cluster: None for node in self.nodes for cluster in node.clusters})

    @property
    def nodes_and_anchors(self) -> list[Node]:
        """The nodes, and the closed node that each cluster has if it becomes a callout."""
        return [*self.nodes, *(x.closed for x in self.clusters if x.closed)]
