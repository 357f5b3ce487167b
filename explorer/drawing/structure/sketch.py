"""Turns an outline into a diagram, given which of its groups are open."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from explorer.analysis.tables import plural
from explorer.drawing.layout import font_metrics
from explorer.drawing.structure import captions, labels
from explorer.drawing.structure.diagram import Cluster, Diagram, Edge, Node
from explorer.drawing.structure.outline import (
    FUSED,
    PHASE,
    REPEAT,
    UPDATE,
    Group,
    is_sum,
    residual_span,
)
from explorer.drawing.structure.plumbing import base_name
from explorer.drawing.structure.steps import Step, Subject, View, chosen_names
from explorer.graph import Tier

_PURPOSE_WIDTH = 180
_MOST_CHOSEN_NAMES = 8  # on one node, besides those given by `set_parameter_name`


@dataclass(frozen=True)
class Detail:
    """How much of an outline is drawn."""

    opened: frozenset[Group] = frozenset()
    frameless: frozenset[Group] = frozenset()
    merges: bool = False  # closed neighbours of one class share a node, though their sizes differ
    fuses: bool = False  # a layer shares a node with the norm and the activation after it
    is_terse: bool = False  # leaves out the weights and paths that nobody chose


class Sketcher:
    def __init__(self, subject: Subject, root: Group, plain_names: bool) -> None:
        self.subject, self.root, self._plain_names = subject, root, plain_names
        self.residuals = {step: start for step in root.steps if (start := residual_span(step))}
        self._readers = collections.Counter(x for step in root.steps for x in step.sources)
        chosen = chosen_names(subject)
        # Found once, because there are as many twins as the model has ops.
        self._chosen = {
            step: [x for twin in (step, *step.twins) for x in twin.inputs if x in chosen]
            for step in root.steps
        }

    def sketch(self, detail: Detail) -> Diagram:
        nodes = _join_outputs(list(self._nodes(self.root, detail, (), "")))
        for node in nodes:
            _mark_tiers(node)
        homes = {step: node for node in nodes for step in node.steps}
        edges: dict[tuple[Node, Node], Edge] = {}
        for step, node in homes.items():
            for source, view in step.sources.items():
                if homes[source] is not node:
                    type = _type_leaving(homes[source], source, view, step.kind == "output")
                    edge = Edge(homes[source], node, labels.shape_text(type))
                    edge = edges.setdefault((edge.source, node), edge)
                    is_branch = self.residuals.get(step) is source or self._readers[source] == 1
                    edge.is_residual |= not node.key and is_sum(step) and is_branch
        carries = {
            (homes[source], node): None
            for step, node in homes.items()
            for source in step.carried
            if any(cluster.style == "repeat" for cluster in node.clusters)
        }
        return Diagram(nodes, list(edges.values()), [Edge(*pair, "") for pair in carries])

    def _nodes(
        self, group: Group, detail: Detail, clusters: tuple[Cluster, ...], within: str
    ) -> Iterator[Node]:
        for first, *others in _runs(self._fused(group, detail), detail):
            if isinstance(first, Step):
                yield self._step_node(first, group, detail, clusters, within)
            elif first not in detail.opened:
                run_of = [first, *(other for other in others if isinstance(other, Group))]
                yield self._closed_node(run_of, detail, clusters, within)
            elif first in detail.frameless and first.copies == 1:
                is_named = first.is_container or first.path[-1:].isdigit()
                yield from self._nodes(first, detail, clusters, within if is_named else first.path)
            else:
                inner = (*clusters, self._cluster(first, within))
                nodes = list(self._nodes(first, detail, inner, first.path or within))
                if first.path and first.steps[0].origin.phase == "forward":
                    nodes[-1].name = captions.shortened(first.path, within)
                yield from nodes

    def _fused(self, group: Group, detail: Detail) -> list[Group | Step]:
        parts: list[Group | Step] = []
        for part in group.children:
            last = parts[-1] if parts else None
            if detail.fuses and isinstance(last, Group) and not {last, part} & detail.opened:
                layers = last.children if last.kind == FUSED else [last]
                steps = part.steps if isinstance(part, Group) else [part]
                both = Group("", last.path, FUSED, [*layers, part], last.steps + steps, group)
                is_only_reader = (
                    self._readers[last.steps[-1]] == 1 and last.steps[-1] in steps[0].sources
                )
                if (
                    is_only_reader
                    and both.is_compound
                    and last.copies == getattr(part, "copies", 1) == 1
                ):
                    parts[-1] = both
                    continue
            parts.append(part)
        return parts

    def _cluster(self, group: Group, within: str) -> Cluster:
        label = captions.kind_label(group) + captions.times(group.copies)
        path = captions.path_range(group.paths or [group.path], within)
        if group.is_container and group.copies == 1:
            label, path = path, ""
        if group.is_parallel:
            path = f"{path} in parallel".strip()
        style = "repeat" if group.copies > 1 else "module"
        return Cluster(label, path, group.key, group.path, style)

    def _step_node(
        self, step: Step, group: Group, detail: Detail, clusters: tuple[Cluster, ...], within: str
    ) -> Node:
        if step.op is None:
            node = Node(step.name, [step], clusters, "end", "end", name=step.name)
            if step.kind == "output":
                node.captions = self._weights([step], detail, within)
            return node
        is_plain = self._plain_names or (
            group.parent is not None and group.is_layer and not is_intricate(group)
        )
        label = labels.plain_label(step.op) if is_plain else labels.step_label(step)
        node = Node(label, [step], clusters, labels.role_of(label), module=step.origin.module)
        node.captions = _purpose(step) + self._weights([step], detail, within)
        sign = labels.SIGNS.get(base_name(step.name)) if labels.is_recorded(step.op) else None
        if (
            sign in ("+", "×")
            and len(step.sources) + len(step.carried) > 1
            and not is_plain
            and not node.captions
        ):
            node.form, node.sequel = "sign", sign
        return node

    def _closed_node(
        self, run: list[Group], detail: Detail, clusters: tuple[Cluster, ...], within: str
    ) -> Node:
        group, steps = run[0], [step for group in run for step in group.steps]
        if group.is_lowered and (group.is_layer or len(steps) == 1) and group.copies == 1:
            return self._lowered_layer(group, detail, clusters, within)
        label, sequel = captions.closed_label(group)
        copies = sum(group.copies for group in run)
        if len(run) > 1:
            label, sequel = captions.kind_label(group) + captions.times(copies), ""
        paths = [path for group in run for path in group.paths or [group.path]]
        path = captions.path_range(paths, within)
        node = Node(label, steps, clusters, sequel=sequel, key=group.key, module=group.path)
        node.name = ("∂ " if steps[0].origin.phase == "backward" else "") + path
        is_fused = group.is_compound or (group.is_container and group.weight == 1)
        node.role = labels.role_of(label) if group.is_layer or is_fused else "block"
        node.form = "stack" if copies > 1 else "box" if group.is_layer else "block"
        shows_weights = group.is_layer and copies == 1 and steps[0].origin.phase != "backward"
        if (shows_weights and group.kind != UPDATE) or group.kind == FUSED:
            node.captions = self._weights(steps, detail, within)
        else:
            is_shown = path and not detail.is_terse and group.kind not in (PHASE, REPEAT)
            node.captions = [path] * bool(is_shown) + self._chosen_names(steps)
        return node

    def _lowered_layer(
        self, group: Group, detail: Detail, clusters: tuple[Cluster, ...], within: str
    ) -> Node:
        """In a stage it is the ops that matter, so a layer is named after its main one."""

        def weight(step: Step) -> tuple[bool, bool]:
            assert step.op
            what = step.op.kwargs.get("label") or step.name
            return bool(re.search("conv|mm$|matmul|pooling", str(what))), bool(step.inputs)

        main = max(group.steps, key=weight)
        node = self._step_node(main, group, detail, clusters, within)
        node.name = captions.shortened(group.path, within)
        if others := len(group.steps) - 1:
            node.steps, node.key, node.module = group.steps, group.key, group.path
            node.role = labels.role_of(group.kind)
            node.captions = [*_purpose(main), f"+{plural(others, 'op')} in {node.name}"]
            node.captions += self._chosen_names(group.steps)
        elif not main.inputs and node.name:
            node.captions.append(node.name)
        return node

    def _chosen_names(self, steps: list[Step]) -> list[str]:
        subject = self.subject
        chosen = dict.fromkeys(position for step in steps for position in self._chosen[step])
        renamed = [x for x in chosen if subject.graph.inputs[x] in subject.renamed]
        if steps[0].origin.phase != "forward":  # they are on the forward op already
            return []
        others = [x for x in chosen if x not in renamed]
        more = len(others) - _MOST_CHOSEN_NAMES
        names = [subject.name(x) for x in renamed + others[:_MOST_CHOSEN_NAMES]]
        return names + [f"+{more} more"] * (more > 0)

    def _weights(self, steps: list[Step], detail: Detail, within: str) -> list[str]:
        chosen = self._chosen_names(steps)
        names = dict.fromkeys(self.subject.name(x) for step in steps for x in step.inputs)
        usual = [] if detail.is_terse else [name for name in names if name not in chosen]
        return chosen + captions.weight_lines(usual, within)


def _purpose(step: Step) -> list[str]:
    """A kernel's name, or what a generic op computes."""
    is_lowered = step.op and not labels.is_recorded(step.op)
    label = step.op.kwargs.get("label") if step.op and is_lowered else None
    return font_metrics.wrapped(label, _PURPOSE_WIDTH) if isinstance(label, str) else []


def _mark_tiers(node: Node) -> None:
    """What the device did not run is marked in every picture."""
    tiers = collections.Counter(step.op.tier for step in node.steps if step.op)
    for tier, words in ((Tier.HOST, "on the host"), (Tier.KERNEL, "by a custom kernel")):
        if count := tiers[tier]:
            is_whole = count == tiers.total()
            node.captions.append(words if is_whole else f"{plural(count, 'op')} {words}")
            node.is_elsewhere = True
            if node.form == "sign":
                node.form, node.sequel = "box", ""


def _type_leaving(node: Node, step: Step, view: View | None, is_returned: bool) -> Any:
    """Of a step's result as it leaves its node, after the plumbing inside and before the rest."""
    views = []
    while view:
        views.append(view)
        view = view.earlier
    if not views or is_returned:
        return views[0].type if views else step.type
    made, paths = views[-1], [scope.path for scope in step.origin.scopes]
    level = paths.index(node.module) + 1 if node.module in paths else 0

    def is_inside(view: View) -> bool:
        if node.label.endswith("()"):
            return any(node.label.endswith(f"{x.function}()") for x in view.source.stack)
        if level and node.key:
            return view.source.scopes[:level] == made.source.scopes[:level]
        # A product is taken of matrices, and a view on the same line restores the batch.
        old, new = (getattr(x.type, "shape", ()) for x in (made, view))
        return view.source == made.source and len(new) > len(old) > 1 and new[-1:] == old[-1:]

    return next(filter(is_inside, views), made).type


def is_intricate(layer: Group) -> bool:
    """Whether a layer of PyTorch's has a structure of its own that is worth a picture."""
    return layer.kind in (*labels.RECURRENT, "MultiheadAttention") or "Transformer" in layer.kind


def _runs(parts: list[Group | Step], detail: Detail) -> Iterator[list[Group | Step]]:
    """The children, with those together that may share a node: closed, of one class, in a chain."""

    def follows(part: Group | Step, last: Group | Step) -> bool:
        if isinstance(part, Step) or isinstance(last, Step) or part.kind != last.kind:
            return False
        if any(x in detail.opened or x.is_layer or x.is_compound for x in (part, last)):
            return False
        inside = set(last.steps)
        return part.kind != PHASE and any(not inside.isdisjoint(x.sources) for x in part.steps)

    run = parts[:1]
    for part in parts[1:]:
        if not (detail.merges and follows(part, run[-1])):
            yield run
            run = []
        run.append(part)
    if run:
        yield run


def _join_outputs(nodes: list[Node]) -> list[Node]:
    """Many outputs of one node, such as a key-value cache, are drawn as one."""
    homes = {step: node for node in nodes for step in node.steps}
    alike: dict[object, list[Node]] = {}
    for node in nodes:
        step = node.steps[0]
        is_output = step.kind == "output" and step.sources and not node.captions
        key = frozenset(map(homes.get, step.sources)) if is_output else node
        alike.setdefault(key, []).append(node)
    joined = []
    for first, *others in alike.values():
        if len(others) > 1 or any(other.label == first.label for other in others):
            first.steps += [other.steps[0] for other in others]
            first.captions, others = [f"+{len(others)} more"], []
        joined += [first, *others]
    return joined
