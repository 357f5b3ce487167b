"""Applies the author's labels, colours, groups and callouts, and hides what was asked."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from dataclasses import replace

from explorer.drawing import formulas
from explorer.drawing.diagram.addresses import Catalog, EdgeMatch, Match
from explorer.drawing.diagram.model import Look
from explorer.drawing.options import DrawOptions, NoSuchEdge, NotInGraph
from explorer.drawing.structure.grouping import grouped
from explorer.drawing.structure.outline import REPEAT, USER_GROUP, Group
from explorer.drawing.structure.vertices import Vertex
from explorer.graph import Graph

Link = tuple[Vertex, Vertex]  # a source and its reader
# The alternative ways to bring something into view. Each is a list of groups to open.
VisibilityGoal = list[list[Group]]


class Authoring:
    def __init__(self, options: DrawOptions, catalog: Catalog) -> None:
        """Resolves every key. Of two keys for one thing, the later overrules the earlier."""
        self._catalog = catalog
        self._own_names: dict[str, set[str]] = collections.defaultdict(set)
        self._own_names |= {
            key: {f"group:{x}"} for x in options.groups for key in (x, f"group:{x}")
        }
        self._edge_keys: list[tuple[str, str, list[EdgeMatch], dict[str, object]]] = []
        self._to_show: list[Match] = []
        self._labels: dict[str, str] = {}
        self._colours: dict[str, str] = {}
        self._hidden: set[str] = set()
        for key, label in options.labels.items():
            addresses = self._find("labels", key, label=label)
            self._labels |= dict.fromkeys(addresses, label)
            if addresses:
                self._own_names[formulas.as_typed(label)] |= addresses
        for key, colour in options.colors.items():
            self._colours |= dict.fromkeys(self._find("colors", key, colour=colour), colour)
        self._groups = {
            name: {address for key in keys for address in self._members(key)}
            for name, keys in options.groups.items()
        }
        for key in options.hide:
            for address in self._find("hide", key, is_hidden=True):
                is_group = address.startswith("group:")
                self._hidden |= self._groups[address[len("group:") :]] if is_group else {address}
        self._callouts = [
            catalog.find("callouts", x, self._own_names) for x in options.callouts or ()
        ]
        for key, match in zip(options.callouts or (), self._callouts, strict=True):
            if match.addresses <= catalog.around.keys():
                raise NotInGraph(
                    "callouts", key, "only a module, a function or a group can be opened."
                )
        self._links: list[tuple[list[Link], dict[str, object]]] = []
        self._looks_within_blocks: dict[Vertex, list[int]] = collections.defaultdict(list)

    def _find(self, option: str, key: str, **look: object) -> frozenset[str]:
        """Returns a key's addresses. A key for edges has none, and gives the edges its `look`."""
        if edges := self._catalog.find_edges(option, key, self._own_names):
            self._edge_keys.append((option, key, edges, look))
            return frozenset()
        match = self._catalog.find(option, key, self._own_names)
        self._to_show += [match] if option != "hide" else []
        return match.addresses

    def _members(self, key: str) -> frozenset[str]:
        """Returns the addresses that a key adds to a group. An edge adds both its ends."""
        edges = self._catalog.find_edges("groups", key, self._own_names)
        ends = frozenset().union(*(side for edge in edges for side in edge))
        return ends or self._catalog.find("groups", key, self._own_names).addresses

    def _addresses(self, vertex: Vertex) -> list[str]:
        """Returns the addresses of the vertex and of its enclosing groups, outermost first."""
        scopes = [f"group:{x.path}" if x.kind == USER_GROUP else x.path for x in vertex.scopes]
        others = [x for x in self._catalog.around.get(vertex.path, ()) if x not in scopes]
        phases = [x for x in others if x == vertex.origin.phase]
        return [*phases, *scopes, *(x for x in others if x not in phases), vertex.path]

    # Before the vertices are found

    def hidden_and_shown(self, graph: Graph, paths: Sequence[str]) -> tuple[set[int], set[int]]:
        """Returns the positions of the ops to hide, and of the plumbing to show since it is named.
        `paths` has the address of each op."""
        around = self._catalog.around
        drawn = {x for path, groups in around.items() for x in (path, *groups)}
        named = {x for match in self._to_show for x in match.addresses}.union(
            *self._groups.values()
        )
        named -= drawn
        hidden, shown = set[int](), set[int]()
        if not (named or self._hidden):
            return hidden, shown
        for position, (op, path) in enumerate(zip(graph.ops, paths, strict=True)):
            addresses = {path, *(x.path for x in op.source.scopes), *around.get(path, ())}
            if addresses & self._hidden:
                hidden.add(position)
            elif addresses & named and op.results:
                shown.add(position)
        return hidden, shown

    # Before folding

    def arranged(self, vertices: list[Vertex]) -> list[Vertex]:
        """Returns the vertices without the hidden inputs and outputs, and in their groups."""
        ends = (x for x in vertices if x.op is None)
        if gone := {x for x in ends if not self._hidden.isdisjoint(self._addresses(x))}:
            vertices = [x for x in vertices if x not in gone]
            for vertex in vertices:
                vertex.preds = {x: views for x, views in vertex.preds.items() if x not in gone}
        for name, members in self._groups.items():
            vertices = grouped(vertices, name, lambda x, members=members: self._level(x, members))  # type: ignore[misc]
        for vertex in vertices:
            vertex.label = self._labels.get(vertex.path, "")
            addresses = self._addresses(vertex) if self._colours else []
            vertex.colour = next(filter(None, map(self._colours.get, reversed(addresses))), "")
        for number, (option, key, edges, look) in enumerate(self._edge_keys):
            links = [link for edge in edges for link in self._links_of(edge, vertices)]
            if not links and not any(self._is_lost(edge, vertices) for edge in edges):
                raise NoSuchEdge(option, key)
            self._links.append((links, look))
            for source, target in links:
                target.is_named |= "label" in look
                blocks = {x.kind for x in target.scopes if x.path[-1:].isdigit()}
                if any(x.kind in blocks for x in source.scopes):
                    self._looks_within_blocks[target].append(number)
        return vertices

    def _level(self, vertex: Vertex, members: set[str]) -> int | None:
        addresses = self._addresses(vertex)
        if members.isdisjoint(addresses):
            return None
        scopes = (f"group:{x.path}" if x.kind == USER_GROUP else x.path for x in vertex.scopes)
        return next((n for n, x in enumerate(scopes) if x in members), len(vertex.scopes))

    def _links_of(self, edge: EdgeMatch, vertices: list[Vertex]) -> Iterator[Link]:
        """Yields the edges that leave the match's sources and enter its targets."""
        for target in vertices:
            inner = set(self._addresses(target))
            for source in target.preds if inner & edge.targets else ():
                outer = set(self._addresses(source))
                if (outer - inner) & edge.sources and (inner - outer) & edge.targets:
                    yield source, target

    def _is_lost(self, edge: EdgeMatch, vertices: list[Vertex]) -> bool:
        """Whether `hide=` or `focus=` has taken one end of the edge away."""
        there = {address for vertex in vertices for address in self._addresses(vertex)}
        return any(map(there.isdisjoint, edge))

    def fold_key(self, vertex: Vertex) -> object:
        """Returns a key that must be equal for blocks to be folded together."""
        addresses = self._addresses(vertex) if self._labels else ()
        labels = tuple(self._labels.get(x) for x in addresses if not x.startswith(REPEAT))
        return labels, vertex.colour, tuple(self._looks_within_blocks.get(vertex, ()))

    # After folding

    def name(self, root: Group) -> None:
        for group in root.descendants():
            own = formulas.marked("groups", group.path) if group.kind == USER_GROUP else ""
            if group.phase == "backward" and group.path in self._labels:
                own = f"∂ {self._labels[group.path]}"
            group.label = self._labels.get(group.address, own)
            group.colour = self._colours.get(group.address, "")

    def look(self, address: str) -> Look:
        is_hidden = address in self._hidden
        return Look(self._labels.get(address, ""), self._colours.get(address, ""), is_hidden)

    def edge_looks(self, root: Group) -> dict[Link, Look]:
        first = {x: vertex for vertex in root.vertices for x in vertex.all_copies}
        looks: dict[Link, Look] = {}
        for links, look in self._links:
            for link in ((first[source], first[target]) for source, target in links):
                looks[link] = replace(looks.get(link, Look()), **look)  # type: ignore[arg-type]
        return looks

    def goals(self, root: Group) -> list[VisibilityGoal]:
        """Returns what must be open for all that the author has named to be in view."""
        around: dict[str, list[list[Group]]] = collections.defaultdict(list)
        homes: dict[Vertex, list[Group]] = {}
        if not (self._to_show or self._links):
            return []
        for group in (root, *root.descendants()):
            inside = [*group.ancestors(), group] if group is not root else []
            for child in group.children:
                if isinstance(child, Group):
                    around[child.address].append(inside)
                else:
                    around[child.path].append(inside)
                    homes |= dict.fromkeys(child.all_copies, inside)
        goals: list[VisibilityGoal] = []
        for addresses, is_any in self._to_show:
            ways = [found for address, found in around.items() if address in addresses]
            goals += [[way for found in ways for way in found]] if is_any else ways
        for links, look in self._links:
            shared = [[x for x in homes[a] if x in homes[b]] for a, b in links]
            goals += [] if "is_hidden" in look else [shared]
        return [goal for goal in goals if goal]

    def callouts(self, root: Group) -> list[Group]:
        """Returns one group for each key. Any copy of a folded block names the fold."""
        kept = {x.path: vertex for vertex in root.vertices for x in vertex.all_copies}
        found = []
        for match in self._callouts:
            inside = [
                (kept[path], groups.index(address))
                for path, groups in self._catalog.around.items()
                for address in match.addresses.intersection(groups)
                if path in kept
            ]
            firsts = {self._catalog.around[vertex.path][level] for vertex, level in inside}
            groups = [x for x in root.descendants() if x.address in firsts | match.addresses]
            found += sorted(groups, key=lambda group: -group.copies)[:1]
        return found
