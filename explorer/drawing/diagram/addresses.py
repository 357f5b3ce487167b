"""Finds what a key of `labels=`, `colors=`, `hide=`, `groups=` or `callouts=` refers to.

Each thing has one address: a module's path, `encoder.relu#2` for an op, `input:x`, `output:y`,
`group:Stem`, `argument:mask` for an oval in a callout, or the key of a helper function or a phase.
A key stands for a set of addresses.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from explorer.drawing.diagram.model import Diagram
from explorer.drawing.options import NoSuchModule
from explorer.drawing.structure import captions, labels
from explorer.drawing.structure.outline import REPEAT, Group, matches
from explorer.drawing.structure.vertices import paths_of

ARROW = re.compile(r"\s*(?:->|→)\s*")
_LIBRARY = re.compile(r"^(?:torch\.)?(?:nn\.)?(?:functional\.|f\.|aten\.)?")


class Match(NamedTuple):
    addresses: frozenset[str]
    is_any: bool  # the key is a name or a pattern, so one match in view is enough


class EdgeMatch(NamedTuple):
    sources: frozenset[str]
    targets: frozenset[str]


@dataclass
class Catalog:
    """The addresses in a graph, and the names that they show when the author changes nothing."""

    _modules: Collection[str]
    _ops: Collection[str]
    _arguments: Collection[str]  # the names of modules' arguments, which callouts show
    drawn: Callable[[], Diagram] = lambda: Diagram([], [])  # asked only if no other name matches
    around: dict[str, list[str]] = field(default_factory=dict)  # each vertex's groups, outer first
    _names: dict[str, set[str]] = field(default_factory=dict)
    _ends: dict[str, str] = field(default_factory=dict)  # the name of each input and output
    _others: set[str] = field(default_factory=set)  # groups that are no modules

    def add_outline(self, group: Group, around: tuple[str, ...] = ()) -> None:
        """Adds the groups and vertices under the root, before it is folded."""
        for child in group.children:
            if isinstance(child, Group):
                label = captions.kind_label(child)
                names = () if child.is_container else (label, captions.family(label))
                self._add_names(child.address, child.kind, *names)
                self._others.update([child.address] if child.address != child.path else ())
                self.add_outline(child, (*around, child.address))
                continue
            self.around[child.path] = list(around)
            if child.op is None:
                self._ends[child.path] = child.name
            elif group.parent is None or not group.is_layer:
                label, name = labels.vertex_label(child), _op_name(child.path)
                sign = labels.SIGNS.get(name, "") if len(child.preds) > 1 else ""
                self._add_names(child.path, label, captions.family(label), name, sign)

    def add_folds(self, root: Group) -> None:
        """Adds the folded repeats that are not modules."""
        for group in (x for x in root.descendants() if x.kind == REPEAT):
            self._others.add(group.address)
            self._add_names(group.address, captions.kind_label(group))
            for vertex in (x for own in group.vertices for x in own.all_copies):
                self.around[vertex.path].append(group.address)

    def _add_names(self, address: str, *names: str) -> None:
        for name in filter(None, names):
            self._names.setdefault(_normal(name), set()).add(address)

    def find(self, option: str, key: str, own: Mapping[str, Collection[str]]) -> Match:
        """Resolves a key as a path, or else as a name. `own` has the author's own names."""
        if found := self._by_path(key):
            return Match(frozenset(found), any(char in key for char in "*?["))
        if key in own:
            return Match(frozenset(own[key]), True)
        named = self._names.get(_normal(key)) or self._names.get(_normal(_without_count(key)))
        exact = () if _normal(key) in self._names else self._in_figure(key)
        if found := set(exact or named or own.get(_without_count(key), ())):
            return Match(frozenset(found), True)
        if _normal(key).replace(" ", "_") in self._arguments:
            return Match(frozenset([f"argument:{_normal(key).replace(' ', '_')}"]), True)
        ends = (path if name in self._modules else name for path, name in self._ends.items())
        ops = (x.removesuffix("#1") for x in self._ops if x in self.around and "." not in x)
        raise NoSuchModule(option, key, {*self._modules, *ends, *ops, *own}, is_any_name=True)

    def find_edges(
        self, option: str, key: str, own: Mapping[str, Collection[str]]
    ) -> list[EdgeMatch]:
        """Returns what "a -> b" stands for, or a shape that edges show. Other keys give nothing."""
        if len(ends := ARROW.split(key)) == 2 and key not in own and not self._by_path(key):
            everything = frozenset(self.around)
            try:
                found = (everything if x == "*" else self.find(option, x, own)[0] for x in ends)
                return [EdgeMatch(*found)]
            except NoSuchModule as error:
                error.path = key
                raise
        shape = _normal(key)
        if (
            "×" not in shape
            or " " in key
            or key in own
            or shape in self._names
            or self._by_path(key)
        ):
            return []
        edges = (x for x in self.drawn().edges if _normal(x.shape) == shape)
        return [
            EdgeMatch(*(frozenset(paths_of(end.vertices)) for end in (x.source, x.target)))
            for x in edges
        ]

    def _by_path(self, key: str) -> set[str]:
        if key in self._ends:
            return {key}
        modules = {x for x in self._modules if _is_outermost_match(x, key, self._modules)}
        modules = {key} if key in self._modules else modules
        module, _, last = key.rpartition(".")
        ops = {
            path
            for path in (self._ops if "*" in key or not modules else ())
            if last in (own := path.rpartition("."))[2:] or (module and last == _op_name(path))
            if matches(own[0], [module])
        }
        ends = {
            path
            for path, name in self._ends.items()
            if _is_end_named(name, key) or (":" in key and matches(path, [key]))
        }
        return modules | ops or {x for x in self._others if matches(x, [key])} or ends

    def _in_figure(self, key: str) -> set[str]:
        """Matches text that appears only in a drawn figure, such as "2 BasicBlocks"."""
        diagram, wanted = self.drawn(), _normal(key)
        nodes = diagram.nodes_and_anchors
        shown = [(x, (x.label, f"{x.label} {x.second_line}", *x.captions[:1])) for x in nodes]
        found = [node.paths for node, texts in shown if wanted in map(_normal, texts)]
        found += [x.paths for x in diagram.clusters if _normal(x.label) == wanted]
        return set(itertools.chain(*found))


def is_named(path: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern matches the path or a prefix of it, such as a ModuleList's path."""
    return bool(path) and any(matches(path, [x]) or path.startswith(f"{x}.") for x in patterns)


def require_matches(option: str, patterns: Iterable[str], paths: Collection[str]) -> None:
    for pattern in patterns:
        if not any(is_named(path, [pattern]) for path in paths):
            raise NoSuchModule(option, pattern, paths)


def _is_outermost_match(path: str, pattern: str, modules: Collection[str]) -> bool:
    """Whether the path matches and no parent does: "blocks.*" means blocks, not their parts."""
    if not is_named(path, [pattern]):
        return False
    outer: Sequence[str] = list(itertools.accumulate(path.split("."), "{}.{}".format))[:-1]
    if pattern.endswith("*"):
        return not any(matches(x, [pattern]) for x in outer if x in modules)
    return matches(path, [pattern]) or outer[-1] == pattern


def _is_end_named(name: str, key: str) -> bool:
    """Whether the key is the name of an input or an output, in any form that a figure shows."""
    short = name.removesuffix(".weight")
    forms = (name, name.replace("_", " "), short.rpartition(".")[2], captions.name_in_words(name))
    return (
        short.endswith(f".{key}")
        or name.startswith(f"{key}[")
        or any(is_named(x, [key]) for x in forms)
    )


def _op_name(path: str) -> str:
    return path.rpartition(".")[2].partition("#")[0]


def _without_count(name: str) -> str:
    return re.sub(r" ×\d+$", "", name)


def _normal(name: str) -> str:
    """Normalizes a name, so that "relu", "F.relu" and "conv 3x3, 64" match a figure's spelling."""
    words = " ".join(name.casefold().split())
    return _LIBRARY.sub("", re.sub(r"(?<=[\d ])x(?=\d)", "×", words))
