"""Builds the diagram of an outline at a given `Detail`: the nodes, their text and the edges."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from explorer.analysis.tables import plural
from explorer.drawing import font_metrics
from explorer.drawing.diagram.edges import edges_between
from explorer.drawing.diagram.inputs_outputs import find_side_outputs, join_ends
from explorer.drawing.diagram.merging import Detail, fused, runs
from explorer.drawing.diagram.model import Cluster, Diagram, Edge, Look, Node, PassedArgument
from explorer.drawing.diagram.shape_labels import ShapeWriter
from explorer.drawing.options import DrawOptions
from explorer.drawing.structure import captions, labels, landmarks
from explorer.drawing.structure.attention import closed_scale, unusual_scale
from explorer.drawing.structure.outline import (
    FUSED,
    PHASE,
    REPEAT,
    UPDATE,
    USER_GROUP,
    Group,
    is_sum,
    residual_span,
)
from explorer.drawing.structure.plumbing import base_name
from explorer.drawing.structure.similarity import BlockComparer, Similarity
from explorer.drawing.structure.vertices import (
    NUMBERED,
    AnnotatedGraph,
    Vertex,
    chosen_names,
    paths_of,
)
from explorer.graph import Kind, Tier
from explorer.graph.names import few

_PURPOSE_WIDTH = 180
_MAX_CHOSEN_NAMES = 8  # on one node, besides those given by `set_parameter_name`


class Sketcher:
    def __init__(
        self,
        annotated: AnnotatedGraph,
        root: Group,
        comparer: BlockComparer,
        options: DrawOptions,
        looks: Mapping[tuple[Vertex, Vertex], Look],
        look_of: Callable[[str], Look],
    ) -> None:
        self._look_of = look_of
        self._looks, self._write_shape = looks, ShapeWriter(annotated, options)
        self.annotated, self.root, self._comparer = annotated, root, comparer
        self._plain_names, self._is_for_paper = options.plumbing, options.style == "paper"
        self._focus = options.focus or ""
        self.residuals = {
            vertex: start for vertex in root.vertices if (start := residual_span(vertex))
        }
        self._readers = collections.Counter(x for vertex in root.vertices for x in vertex.preds)
        self.adapter = landmarks.adapter(root, annotated.trainable)
        self._adapter = self.adapter and self.adapter.kind
        chosen = chosen_names(annotated)
        # Computed once, because the folded copies cover all the model's ops.
        self._chosen = {
            vertex: [x for copy in vertex.all_copies for x in copy.inputs if x in chosen]
            for vertex in root.vertices
        }

    def sketch(self, detail: Detail) -> Diagram:
        detail = replace(detail, is_terse=detail.is_terse or self._is_for_paper)
        nodes = join_ends(list(self._nodes(self.root, detail, (), self._focus)))
        for node in nodes:
            _mark_tiers(node)
            if len(colours := {vertex.colour for vertex in node.vertices}) == 1:
                node.colour = node.colour or colours.pop()
        homes = {vertex: node for node in nodes for vertex in node.vertices}
        carries = {
            (homes[source], node): None
            for vertex, node in homes.items()
            for source in vertex.carried
            if any(cluster.style == "repeat" for cluster in node.clusters)
            or (_is_effect(vertex) and (homes[source] is not node or not node.key))
        }
        for source, _ in carries:
            source.name = source.name or base_name(source.label)
        passed = self.annotated.module_arguments
        edges = edges_between(nodes, self._is_residual, passed, self._write_shape, self._looks)
        if detail.drops_side_outputs and (side_outputs := find_side_outputs(nodes, edges)):
            nodes = [node for node in nodes if node not in side_outputs]
            edges = [edge for edge in edges if edge.target not in side_outputs]
        for edge in edges:
            start = edge.source.vertices[0]
            is_aside = start.is_learned or (
                start.op and not any(x.preds for x in edge.source.vertices)
            )
            if detail.drops_inner_shapes and (
                is_aside or any(x.closed for x in edge.target.clusters)
            ):
                edge.shape, edge.at_frames = "", {} if is_aside else edge.at_frames
        return Diagram(nodes, edges, [Edge(*pair, "") for pair in carries])

    def _is_residual(self, source: Vertex, vertex: Vertex) -> bool:
        is_branch = self.residuals.get(vertex) is source or self._readers[source] == 1
        return is_branch and is_sum(vertex)

    def _nodes(
        self, group: Group, detail: Detail, clusters: tuple[Cluster, ...], within: str
    ) -> Iterator[Node]:
        for first, *others in runs(fused(group, detail, self._readers), detail):
            if isinstance(first, Vertex):
                yield self._vertex_node(first, group, detail, clusters, within)
            elif first not in detail.opened:
                run_of = [first, *(other for other in others if isinstance(other, Group))]
                yield self._closed_node(run_of, detail, clusters, within)
            elif first in detail.frameless and first.copies == 1:
                is_named = first.is_container or first.path[-1:].isdigit()
                yield from self._nodes(first, detail, clusters, within if is_named else first.path)
            else:
                inner = (*clusters, self._cluster(first, within))
                is_free = (
                    first not in detail.in_place and first.kind != PHASE and not first.is_region
                )
                if detail.called_out is not None:
                    inner[-1].is_called_out = is_free = first in detail.called_out
                if is_free:
                    inner[-1].closed = self._closed_node([first], detail, clusters, within)
                nodes = list(self._nodes(first, detail, inner, first.path or within))
                if first.is_region:
                    nodes[-1].name = first.kind if first.kind.startswith("^") else nodes[-1].name
                elif first.path and first.phase == "forward":
                    nodes[-1].name = captions.shortened(first.path, within)
                yield from nodes

    def _cluster(self, group: Group, within: str) -> Cluster:
        label = (group.label or captions.kind_label(group)) + captions.times(group.copies)
        path = captions.path_range(group.paths or [group.path], within)
        if group.is_container and group.copies == 1 and not group.label:
            label, path = path, ""
        path = "" if self._is_for_paper or group.kind == USER_GROUP or group.is_region else path
        path = ", ".join(filter(None, (path * (path != label), *_about_copies(group))))
        style = "repeat" if group.copies > 1 else "module"
        passed = self.annotated.module_arguments.get(group.path, {}).items()
        arguments = {}
        for value, argument in passed:
            name = argument.name.partition("[")[0]
            look = self._look_of(f"argument:{name.lower()}")
            arguments[value] = PassedArgument(
                self._in_words(name), argument.name[len(name) :], look
            )
        names = label, path, group.key, group.path
        return Cluster(*names, style, None, arguments, group.addresses, group.colour)

    def _in_words(self, name: str) -> str:
        return captions.name_in_words(name) if self._is_for_paper else name

    def _vertex_node(
        self,
        vertex: Vertex,
        group: Group,
        detail: Detail,
        clusters: tuple[Cluster, ...],
        within: str,
    ) -> Node:
        if vertex.op is None:
            short = captions.shortened(vertex.name.removesuffix(".weight"), within)
            name = vertex.title or (short if vertex.is_learned else vertex.name)
            is_renamed = any(
                self.annotated.graph.inputs[x] in self.annotated.renamed for x in vertex.inputs
            )
            name = vertex.name if is_renamed else name
            parameters = self.annotated.trainable  # empty if they are not known
            is_fixed = vertex.is_learned and parameters and vertex.inputs[0] not in parameters
            name = vertex.label or name
            role = "embedding" if vertex.is_learned and not is_fixed else "end"
            node = Node(name, [vertex], clusters, role, "end", name=name, paths=paths_of([vertex]))
            node.is_labelled = bool(vertex.label)
            node.captions = ["fixed"] if is_fixed else []
            if vertex.kind == "output":
                node.captions = self._weights([vertex], detail, within)
            return node
        is_plain = self._plain_names or (
            group.parent is not None and group.is_layer and not has_inner_structure(group)
        )
        label = labels.plain_label(vertex.op) if is_plain else labels.vertex_label(vertex)
        node = Node(label, [vertex], clusters, labels.role_of(label), module=vertex.origin.module)
        node.captions = _purpose(vertex) + self._weights([vertex], detail, within)
        node.captions += unusual_scale(vertex.op) if vertex.origin.phase == "forward" else []
        node.paths = paths_of([vertex])
        if self._is_for_paper and node.role == "op" and not node.captions:  # such as a class token
            node.captions = [self._in_words(self.annotated.name(x)) for x in vertex.inputs[:1]]
        _add_remark(node, [vertex])
        if label.startswith("%"):  # a block's argument, or a whole block of LLVM's
            node.name, node.role = label, "block" if node.captions else "end"
            node.form = "box" if node.captions else "end"
        sign = labels.SIGNS.get(base_name(vertex.name)) if labels.is_recorded(vertex.op) else None
        joins = len(vertex.preds) + len(vertex.carried) > 1
        if vertex.label:
            node.label, node.name, node.is_labelled = vertex.label, vertex.label, True
        elif sign in ("+", "×") and joins and label.isalpha() and not (is_plain or node.captions):
            node.form, node.second_line = "sign", sign
        return node

    def _closed_node(
        self, run: list[Group], detail: Detail, clusters: tuple[Cluster, ...], within: str
    ) -> Node:
        group, vertices = run[0], [vertex for group in run for vertex in group.vertices]
        is_one = group.is_layer or (len(vertices) == 1 and not group.is_region)
        if group.is_lowered and is_one and group.copies == 1:
            return self._lowered_layer(group, detail, clusters, within)
        copies, similarity = sum(group.copies for group in run), self._similarity(run)
        label, second_line = captions.closed_label(group, similarity is not None)
        if len(run) > 1:
            name = captions.kind_label(group)
            label, second_line = captions.counted(name, copies, similarity is not None), ""
        paths = [path for group in run for path in group.paths or [group.path]]
        path = captions.path_range(paths, within)
        node = Node(
            label, vertices, clusters, second_line=second_line, key=group.key, module=group.path
        )
        node.name = ("∂ " if vertices[0].origin.phase == "backward" else "") + path
        node.name = node.name.replace("_", " ") if self._is_for_paper else node.name
        is_fused = group.is_compound or (group.is_container and group.size == 1)
        layers = group.children if group.kind == FUSED else run
        node.paths = tuple(
            path
            for x in layers
            for path in (x.addresses if isinstance(x, Group) else paths_of([x]))
        )
        node.role = labels.role_of(label) if group.is_layer or is_fused else "block"
        if group.title and node.role == "block" and "block" not in group.title:
            node.role = labels.role_of(group.title).replace("op", "block")
        is_stack = copies > 1 and (similarity or len(run) == 1)
        node.form = "stack" if is_stack else "box" if group.is_layer else "block"
        shows_weights = group.is_layer and copies == 1 and vertices[0].origin.phase != "backward"
        if (shows_weights and group.kind != UPDATE) or group.kind == FUSED:
            scales = {x: words for x in vertices[1:2] if (words := self._scale(x, vertices))}
            node.captions = [*scales.values()]
            node.captions += self._weights([x for x in vertices if x not in scales], detail, within)
        elif group.is_region:
            node.name = group.kind if group.kind.startswith("^") else path
            node.captions = [plural(sum(not x.name.startswith("%") for x in vertices), "op")]
        else:
            is_vague = second_line.endswith("more") and not (path[-1:].isdigit() or group.label)
            is_shown = path not in ("", label) and (is_vague or not detail.is_terse)
            is_shown &= group.kind not in (PHASE, REPEAT, USER_GROUP)
            node.captions = ([path] if is_shown else []) + self._chosen_names(vertices)
        node.captions += _about_copies(group) if len(run) == 1 else []
        node.captions += (
            [similarity.value] if similarity and similarity.value and "×" in label else []
        )
        if copies == 1 and not any(x in self.residuals for x in vertices[:-1]):
            node.captions += closed_scale(vertices) if vertices[0].origin.phase == "forward" else []
            _add_remark(node, vertices)
            if labels.is_grouped_matmul(next((x for x in vertices if x.inputs), vertices[0])):
                node.form = "stack"
        node.colour = group.colour or next(
            (x.colour for x in group.ancestors()[::-1] if x.colour), ""
        )
        if adapters := [
            x for x in group.children if isinstance(x, Group) and x.kind == self._adapter
        ]:
            places = few((self._in_words(x.path).rpartition(".")[2] for x in adapters), 2)
            node.captions.append(f"{captions.kind_label(adapters[0])} in {places}")
        if group.label:
            node.label = captions.counted(group.label, copies, len(run) == 1 or bool(similarity))
            is_partly_named = group.kind == FUSED and not all(x.label for x in group.children)
            node.name, node.second_line = group.label, node.second_line * is_partly_named
            node.is_labelled = True
        return node

    def _scale(self, vertex: Vertex, layer: list[Vertex]) -> str:
        """Returns "× 8" or "× embed_scale" if a layer is one op, which this vertex scales."""
        name = base_name(vertex.name)
        if not vertex.op or name not in ("mul", "div") or [*vertex.preds, vertex] != layer:
            return ""
        if type(factor := vertex.op.args[1]) in (int, float):
            return f"{labels.SIGNS[name]} {factor:.3g}"
        inputs = self.annotated.graph.inputs
        names = [self.annotated.name(x) for x in vertex.inputs if not inputs[x].type.shape]
        words = self._in_words(names[0].rpartition(".")[2]) if names else ""
        return words and f"{labels.SIGNS[name]} {words}"

    def _similarity(self, run: list[Group]) -> Similarity | None:
        """Returns how similar the parts that a closed node counts are."""
        group = run[0]
        is_counted = len(run) == 1 and (group.is_container or group.kind == REPEAT)
        parts = dict.fromkeys(captions.contents(group) if is_counted else run)
        if len(parts) == 1:
            return Similarity.EXACT
        return self._comparer.similarity([[part] for part in parts])

    def _lowered_layer(
        self, group: Group, detail: Detail, clusters: tuple[Cluster, ...], within: str
    ) -> Node:
        """Returns the node for a layer in a compiler stage, named after its main op."""

        def weight(vertex: Vertex) -> tuple[bool, bool]:
            assert vertex.op
            what = vertex.op.kwargs.get("label") or vertex.name
            return bool(re.search("conv|mm$|matmul|pooling", str(what))), bool(vertex.inputs)

        main = max(group.vertices, key=weight)
        node = self._vertex_node(main, group, detail, clusters, within)
        node.name = captions.shortened(group.path, within)
        if others := len(group.vertices) - 1:
            node.vertices, node.key, node.module = group.vertices, group.key, group.path
            node.role = labels.role_of(group.kind)
            node.captions = [*_purpose(main), f"+{plural(others, 'op')} in {node.name}"]
            node.captions += self._chosen_names(group.vertices)
        elif not main.inputs and node.name:
            node.captions.append(node.name)
        node.label, node.paths = group.label or node.label, group.addresses
        return node

    def _chosen_names(self, vertices: list[Vertex]) -> list[str]:
        annotated = self.annotated
        chosen = dict.fromkeys(position for vertex in vertices for position in self._chosen[vertex])
        renamed = [x for x in chosen if annotated.graph.inputs[x] in annotated.renamed]
        if vertices[0].origin.phase != "forward":  # they are on the forward op already
            return []
        others = [x for x in chosen if x not in renamed and not self._is_for_paper]
        more = len(others) - _MAX_CHOSEN_NAMES
        names = [annotated.name(x) for x in renamed + others[:_MAX_CHOSEN_NAMES]]
        return [*names, f"+{more} more"] if more > 0 else names

    def _weights(self, vertices: list[Vertex], detail: Detail, within: str) -> list[str]:
        chosen = self._chosen_names(vertices)
        names = dict.fromkeys(self.annotated.name(x) for vertex in vertices for x in vertex.inputs)
        usual = [name for name in names if name not in chosen and not NUMBERED.fullmatch(name)]
        if detail.is_terse and not any(vertex.preds for vertex in vertices):
            # Nothing else would say what such a node starts from.
            names_it = vertices[0].label or self._is_for_paper
            short = [x.removesuffix(".weight").rpartition(".")[2] for x in usual[:1]]
            usual = [] if names_it else short
        elif detail.is_terse:
            usual = []
        return chosen + captions.weight_lines(usual, within)


def _is_effect(vertex: Vertex) -> bool:
    return vertex.op is not None and vertex.op.kind is Kind.EFFECT


def _purpose(vertex: Vertex) -> list[str]:
    """Returns the caption of a stage's op: a kernel's name, or what a generic computes."""
    is_lowered = vertex.op and not labels.is_recorded(vertex.op)
    label = vertex.op.kwargs.get("label") if vertex.op and is_lowered else None
    return font_metrics.wrapped(label, _PURPOSE_WIDTH) if isinstance(label, str) else []


def _mark_tiers(node: Node) -> None:
    """Marks a node whose ops run on the host or in a custom kernel."""
    tiers = collections.Counter(vertex.op.tier for vertex in node.vertices if vertex.op)
    for tier, words in ((Tier.HOST, "on the host"), (Tier.KERNEL, "by a custom kernel")):
        if count := tiers[tier]:
            is_whole = count == tiers.total()
            node.captions.append(words if is_whole else f"{plural(count, 'op')} {words}")
            node.runs_elsewhere = True
            if node.form == "sign":
                node.form, node.second_line = "box", ""


def _about_copies(group: Group) -> list[str]:
    is_one_module = group.copies > 1 and group.path and len(set(group.paths)) == 1
    facts = {"one module": is_one_module, "in parallel": group.is_parallel, group.difference: True}
    return [words for words, holds in facts.items() if words and holds]


def _add_remark(node: Node, vertices: list[Vertex]) -> None:
    """Adds attention's heads and mask, the number of experts, or a projection's letters."""
    remarks = [vertex.remark for vertex in vertices if vertex.remark]
    in_words = [*dict.fromkeys(x for x in remarks if not x.isupper())]
    if len(in_words) == 1:
        node.captions.insert(0, in_words[0])
    elif len(remarks) == 1:
        node.label = f"{remarks[0]}: {node.label}"


def has_inner_structure(layer: Group) -> bool:
    """Whether a layer of PyTorch's has a structure of its own that is worth a picture."""
    return layer.kind in (*labels.RECURRENT, "MultiheadAttention") or "Transformer" in layer.kind
