"""Marks each node for whether its weights are frozen, trainable or some of each."""

from collections.abc import Iterable

from explorer.drawing.diagram.model import Diagram, Legend
from explorer.drawing.structure.vertices import AnnotatedGraph, Vertex

BADGES = ("frozen", "trainable")


class Badges:
    def __init__(self, annotated: AnnotatedGraph, is_wanted: bool | None) -> None:
        """By default, badges appear only for a fine-tuned model: one that is mostly frozen."""
        sizes = [0, 0]
        for position, is_trainable in annotated.trainable.items():
            sizes[is_trainable] += annotated.graph.inputs[position].type.numel
        is_fine_tuned = sizes[False] > 2 * sizes[True] > 0
        self._trainable = (
            annotated.trainable if is_wanted or (is_wanted is None and is_fine_tuned) else {}
        )

    def of(self, vertices: Iterable[Vertex]) -> tuple[str, ...]:
        if not self._trainable:
            return ()
        forward = (x for x in vertices if x.origin.phase == "forward")
        weights = (n for vertex in forward for x in vertex.all_copies for n in x.inputs)
        found = {self._trainable[n] for n in weights if n in self._trainable}
        return tuple(BADGES[is_trainable] for is_trainable in sorted(found))

    def paint(self, diagram: Diagram) -> None:
        nodes = diagram.nodes_and_anchors
        for node in nodes:
            node.badges = self.of(node.vertices)
        if shown := [badge for badge in BADGES if any(badge in x.badges for x in nodes)]:
            diagram.legends.append(Legend("Weights", tuple((badge, badge) for badge in shown)))
