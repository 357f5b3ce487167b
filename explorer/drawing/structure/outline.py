"""Nests vertices in their modules, their phases of training and their helper functions."""

from __future__ import annotations

import fnmatch
import functools
import itertools
import math
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from explorer.drawing.structure import labels
from explorer.drawing.structure.plumbing import base_name, is_layer, is_standard
from explorer.drawing.structure.regions import REGION
from explorer.drawing.structure.vertices import AnnotatedGraph, Vertex
from explorer.graph import Frame, Scope

# The kinds of groups that are not modules.
PHASE, UPDATE, REPEAT, FUSED, USER_GROUP = "<phase>", "<update>", "<repeat>", "<fused>", "<chosen>"
_CONTAINER = re.compile(r"Sequential|Module(List|Dict)?")
_MIN_FUNCTION_VERTICES = 3


@dataclass(eq=False)
class Group:
    """An unbroken run of vertices in one call of a module. With `paths`, it is a folded repeat."""

    key: str  # its name in `expand=`
    path: str
    kind: str
    children: list[Group | Vertex] = field(default_factory=list)
    vertices: list[Vertex] = field(default_factory=list)  # after folding, the first copy's
    parent: Group | None = None
    paths: tuple[str, ...] = ()  # of every copy, if it repeats
    is_parallel: bool = False  # no copy reads another
    size: int = 0  # the number of vertices, in all copies
    is_leaf: bool = True
    scope: Scope | None = None
    difference: str = ""  # between its copies, in words
    title: str = ""  # a conventional name, shown in place of its class
    words: str = ""  # its class as a paper would spell it, if it has no title
    label: str = ""  # the author's
    colour: str = ""  # the author's

    @property
    def address(self) -> str:
        """The group's name in `labels=`."""
        if self.kind == REPEAT:
            return f"{REPEAT}{self.vertices[0].path}"
        return f"group:{self.path}" if self.kind == USER_GROUP else self.key or self.path

    @functools.cached_property
    def addresses(self) -> tuple[str, ...]:
        """The addresses of all the copies that it stands for, in outer repeats too."""
        first, is_function = self.vertices[0], self.kind.endswith("()")
        owner = self.parent.path if is_function and self.parent else self.path
        paths = [scope.path for scope in first.origin.scopes]
        if not owner or owner not in paths or self.kind == USER_GROUP:
            return (self.address,)
        scopes = (x.origin.scopes[paths.index(owner) :][:1] for x in first.all_copies)
        phase = "" if first.origin.phase == "forward" else f"{first.origin.phase}:"
        phase = phase if self.address.startswith(phase) else ""
        suffix = self.address.removeprefix(phase).removeprefix(owner)
        return tuple({phase + scope.path + suffix: None for found in scopes for scope in found})

    @property
    def copies(self) -> int:
        return len(self.paths) or 1

    @property
    def phase(self) -> str:
        return self.vertices[0].origin.phase

    @property
    def is_region(self) -> bool:
        return self.scope is not None and self.scope.settings == REGION

    @property
    def is_layer(self) -> bool:
        """Whether it is drawn as one box. A stage's code that is all from one layer is not."""
        if not self.is_leaf or self.is_region or not (self.kind == UPDATE or is_layer(self.kind)):
            return False
        if not self.is_lowered and not is_standard(self.kind) and self.kind != UPDATE:
            # A class with several matmuls, such as LoRALinear, is more than a layer.
            return sum(map(labels.is_matmul, self.vertices)) < 2 or self.phase == "backward"
        return not (self.is_lowered and self._is_all)

    @property
    def _is_all(self) -> bool:
        if self.parent is None:
            return True
        others = (x for x in self.parent.children if x is not self)
        return all(isinstance(x, Vertex) and x.op is None for x in others) and self.parent._is_all

    @property
    def is_lowered(self) -> bool:
        """Whether its ops are those of a compiler's stage."""
        return any(vertex.op and not labels.is_recorded(vertex.op) for vertex in self.vertices[:8])

    @property
    def is_compound(self) -> bool:
        """Whether it is a layer with its norm and activation, which papers draw as one box."""
        layers = [x for x in self.children if isinstance(x, Vertex) or x.is_layer]
        if not len(layers) == len(self.children) <= 3 or self.kind in (REPEAT, USER_GROUP):
            return False
        if len(layers) == 1 and not self.kind.endswith("NormActivation"):  # torchvision's
            return False
        if self.is_lowered or self.title:
            return False
        first, *rest = (
            labels.role_of(labels.vertex_label(x) if isinstance(x, Vertex) else x.kind)
            for x in layers
        )
        is_chain = all(len(vertex.preds) <= 1 for vertex in self.vertices)
        return is_chain and first == "weights" and set(rest) <= {"norm", "activation"}

    @property
    def is_container(self) -> bool:
        """Whether it is better described by its contents than by its class."""
        return (bool(_CONTAINER.fullmatch(self.kind)) and not self.title) or self.is_compound

    def ancestors(self) -> list[Group]:
        """Returns the enclosing groups, outermost first, without the root."""
        found, group = [], self.parent
        while group and group.parent:
            found.append(group)
            group = group.parent
        return found[::-1]

    def descendants(self) -> Iterator[Group]:
        for child in self.children:
            if isinstance(child, Group):
                yield child
                yield from child.descendants()


def vertices_of(parts: Sequence[Group | Vertex]) -> list[Vertex]:
    return [x for part in parts for x in (part.vertices if isinstance(part, Group) else [part])]


def matches(key: str, patterns: Sequence[str]) -> bool:
    return any(key == pattern or fnmatch.fnmatchcase(key, pattern) for pattern in patterns)


def nest(annotated: AnnotatedGraph, vertices: Sequence[Vertex]) -> Group:
    phases = {vertex.origin.phase for vertex in vertices if vertex.op}
    if "optimizer" in phases:
        _scope_updates(annotated, vertices)
    is_lowered = not all(labels.is_recorded(vertex.op) for vertex in vertices if vertex.op)
    if is_lowered and not any(x.settings == REGION for vertex in vertices for x in vertex.scopes):
        vertices = _in_source_order(vertices)
    if len(phases) > 1:
        vertices = _with_outputs_in_their_phases(vertices)
    for end in (x for x in vertices if x.op is None and phases == {"backward"}):
        end.origin = replace(end.origin, phase="backward")
    root = Group("", "", "")
    stack = [root]
    previous: tuple[Scope, ...] = ()
    phase = ""
    for index, vertex in enumerate(vertices):
        vertex.index = index
        scopes = tuple(scope for scope in vertex.scopes if scope.path)
        if len(phases) > 1:
            phase = vertex.origin.phase
            scopes = (Scope(phase, PHASE), *scopes)
        if scopes != previous:
            shared = 0
            for new, old in zip(scopes, previous, strict=False):
                if new.path != old.path or (new is not old and new != old):
                    break
                shared += 1
            del stack[shared + 1 :]
            for scope in scopes[shared:]:
                is_phase = scope.kind == PHASE
                key = (
                    scope.path if is_phase or phase in ("", "forward") else f"{phase}:{scope.path}"
                )
                group = Group(key, "" if is_phase else scope.path, scope.kind, parent=stack[-1])
                group.scope = None if scope.kind in (UPDATE, USER_GROUP) else scope
                stack[-1].children.append(group)
                stack[-1].is_leaf = False
                stack.append(group)
            previous = scopes
        stack[-1].children.append(vertex)
        for group in stack:
            group.vertices.append(vertex)
    for group in (root, *root.descendants()):
        group.size = len(group.vertices)
        own = sum(isinstance(child, Vertex) for child in group.children)
        if own >= _MIN_FUNCTION_VERTICES and not group.is_layer and group.kind != UPDATE:
            _gather_functions(group)
    return root


def _in_source_order(vertices: Sequence[Vertex]) -> list[Vertex]:
    """Reorders a stage's ops by source, since a compiler interleaves those of different modules."""

    def place(vertex: Vertex) -> float:
        if vertex.op:
            return vertex.op.handle if vertex.op.handle >= 0 else sys.maxsize
        return -1 if vertex.kind == "input" else math.inf

    ordered: dict[Vertex, None] = {}
    stack = sorted(vertices, key=place)[::-1]
    while stack:
        if waiting := [source for source in stack[-1].preds if source not in ordered]:
            stack += sorted(waiting, key=place)[::-1]
        else:
            ordered[stack.pop()] = None
    return list(ordered)


def _with_outputs_in_their_phases(vertices: Sequence[Vertex]) -> list[Vertex]:
    """Moves each output to the end of its own phase, so the loss precedes the backward pass."""
    ordered = [vertex for vertex in vertices if vertex.kind != "output"]
    for output in (vertex for vertex in vertices if vertex.kind == "output"):
        last = max(map(ordered.index, output.preds), default=len(ordered) - 1)
        phase = ordered[last].origin.phase
        output.origin = replace(output.origin, phase=phase)
        later = (i for i in range(last, len(ordered)) if ordered[i].origin.phase != phase)
        ordered.insert(next(later, len(ordered)), output)
    return ordered


def _call(part: Group | Vertex) -> tuple[Frame, str] | None:
    """Returns the calling frame and the name of the helper function that a vertex ran in."""
    if isinstance(part, Group) or part.origin.phase == "optimizer" or part.op is None:
        return None
    stack = part.origin.stack
    names = [frame.function for frame in stack]
    # Without a module, the stack starts with the caller of `trace`, then the traced function.
    start = max((i for i, name in enumerate(names) if name == "forward"), default=1)
    for caller, name in zip(stack[start:], names[start + 1 :], strict=False):
        if re.match(r"_?[^\W_]", name) and not re.search("forward|wrap|inner|decorat", name):
            return caller, name
    return None


def _gather_functions(group: Group) -> None:
    children: list[Group | Vertex] = []
    whole = sum(vertex.op is not None for vertex in group.vertices)
    for call, run in itertools.groupby(group.children, _call):
        parts = list(run)
        vertices = [part for part in parts if isinstance(part, Vertex)]
        if call and _MIN_FUNCTION_VERTICES <= len(vertices) < whole:
            kind = f"{call[1].lstrip('_')}()"
            key = f"{group.key}.{kind}" if group.path else kind
            parts = [Group(key, "", kind, parts, vertices, group, size=len(vertices))]
        children += parts
    group.children = children


def _scope_updates(annotated: AnnotatedGraph, vertices: Sequence[Vertex]) -> None:
    """Groups an optimizer's ops, which run outside any module, by the layer that they update."""
    layers = {
        annotated.name(position): vertex.origin.module or annotated.name(position)
        for vertex in reversed(vertices)
        if vertex.op and vertex.origin.phase == "forward"
        for position in vertex.inputs
    }
    updates = [vertex for vertex in vertices if vertex.op and vertex.origin.phase == "optimizer"]
    found: dict[Vertex, str] = {}
    for vertex in updates:
        names = [annotated.name(position) for position in vertex.inputs]
        known = [layers.get(name) or layers.get(name.rpartition(".")[0]) for name in names]
        known += [found.get(source) for source in vertex.preds]
        if len(paths := {path for path in known if path}) == 1:
            found[vertex] = paths.pop()
    for vertex in reversed(updates):
        if vertex in found:
            vertex.scopes = (Scope(found[vertex], UPDATE),)
            for source in vertex.preds:
                if not source.inputs and not source.preds:
                    found.setdefault(source, found[vertex])


def is_sum(vertex: Vertex) -> bool:
    if not vertex.op or len(vertex.preds) < 2:
        return False
    return base_name(vertex.name) == "add" or vertex.op.kwargs.get("label") == "addf"


def residual_span(vertex: Vertex) -> Vertex | None:
    """Returns the start of the residual connection that ends in this sum, or None."""
    if not is_sum(vertex):
        return None
    late, *others = sorted(vertex.preds, key=lambda source: -source.index)
    seen, queue = {late}, [late]
    for found in itertools.islice(queue, 400):
        if found in others:
            return found if vertex.origin.phase == "forward" else None
        fresh = [x for x in found.preds if x not in seen and x.index >= others[-1].index]
        seen.update(fresh)
        queue += fresh
    return None
