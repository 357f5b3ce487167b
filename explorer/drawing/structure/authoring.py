"""The author's own labels, colours and groups, and the modules to hide, by module path."""

import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from explorer.drawing.options import DrawOptions, NoSuchModule
from explorer.drawing.structure.outline import CHOSEN, Group, matches
from explorer.drawing.structure.vertices import Vertex
from explorer.graph import Scope, Source


class Authoring:
    def __init__(self, options: DrawOptions, paths: Collection[str], ends: Collection[str]) -> None:
        """A label or a colour may also be for one of the `ends`: an input or an output."""
        self._options = options
        members = [pattern for patterns in options.groups.values() for pattern in patterns]
        for option, patterns in (("hide", options.hide), ("groups", members)):
            require_matches(option, patterns, paths)
        for option in ("labels", "colors"):
            require_matches(option, getattr(options, option), {*paths, *ends, *options.groups})
        self.label = functools.cache(lambda path: _chosen(options.labels, path))
        self._colour = functools.cache(lambda path: _chosen(options.colors, path))
        self._is_hidden = functools.cache(lambda path: is_named(path, options.hide))

    def hides(self, source: Source) -> bool:
        return bool(self._options.hide) and any(self._is_hidden(x.path) for x in source.scopes)

    def colour(self, vertex: Vertex) -> str:
        """That of the innermost module which has one."""
        paths = _paths(vertex) if self._options.colors else ()
        return next(filter(None, map(self._colour, reversed(paths))), "")

    def distinction(self, vertex: Vertex) -> object:
        labels = tuple(map(self.label, _paths(vertex))) if self._options.labels else ()
        return labels, self.colour(vertex)

    def is_about(self, group: Group) -> bool:
        """Whether the module has to be in view for its label or its colour to show."""
        outer = group.parent.path if group.parent else ""
        is_coloured = self._colour(group.path) not in ("", self._colour(outer))
        return bool(group.path) and (bool(self.label(group.path)) or is_coloured)

    def group(self, vertices: Sequence[Vertex]) -> None:
        """Gives each chosen group a scope around its members, and the plain ops between them."""
        for name, patterns in self._options.groups.items():
            levels = [_level(vertex, patterns) for vertex in vertices]
            members = [n for n, level in enumerate(levels) if level is not None]
            level = 0
            for n in range(members[0], members[-1] + 1) if members else ():
                scopes, own = vertices[n].scopes, levels[n]
                level = level if own is None else own
                if own is not None or (vertices[n].op and len(scopes) == level):
                    vertices[n].scopes = (*scopes[:level], Scope(name, CHOSEN), *scopes[level:])

    def name(self, root: Group) -> None:
        for group in root.descendants():
            own = group.path if group.kind == CHOSEN else group.title
            group.title = (group.path and self.label(group.path)) or own
        for vertex in root.vertices:
            vertex.title = "" if vertex.op else self.label(vertex.name)


def is_named(path: str, patterns: Iterable[str]) -> bool:
    """A ModuleList never runs, so its path names its members."""
    return bool(path) and any(matches(path, [x]) or path.startswith(f"{x}.") for x in patterns)


def require_matches(option: str, patterns: Iterable[str], paths: Collection[str]) -> None:
    for pattern in patterns:
        if not any(is_named(path, [pattern]) for path in paths):
            raise NoSuchModule(option, pattern, paths)


def _chosen(choices: Mapping[str, str], path: str) -> str:
    """A later key overrules an earlier one. "blocks.*" is for the blocks, not for their parts."""
    outer = list(itertools.accumulate(path.split("."), "{}.{}".format))[:-1]

    def fits(pattern: str) -> bool:
        parent, _, last = path.rpartition(".")
        if any(matches(x, [pattern]) for x in outer) and pattern.endswith("*"):
            return False
        return matches(path, [pattern]) or (last.isdigit() and parent == pattern)

    return next((choices[x] for x in reversed(list(choices)) if path and fits(x)), "")


def _paths(vertex: Vertex) -> list[str]:
    return [scope.path for scope in vertex.scopes] if vertex.op else [vertex.name]


def _level(vertex: Vertex, patterns: Sequence[str]) -> int | None:
    return next((n for n, x in enumerate(vertex.scopes) if is_named(x.path, patterns)), None)
