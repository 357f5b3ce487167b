"""Nests steps in their modules, and folds what repeats."""

from __future__ import annotations

import fnmatch
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from explorer.drawing import labels
from explorer.drawing.plumbing import base_name
from explorer.drawing.steps import Step, Subject
from explorer.graph import Scope

PHASE, UPDATE, REPEAT = "<phase>", "<update>", "<repeat>"  # kinds of groups that are not modules
_LONGEST_PERIOD = 96


@dataclass(eq=False)
class Group:
    """One unbroken run of steps inside a module. With `paths`, it stands for several such runs."""

    key: str  # what `expand=` calls it
    path: str
    kind: str
    children: list[Group | Step] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)  # after folding, only those of the first copy
    parent: Group | None = None
    paths: tuple[str, ...] = ()  # of every copy, if it repeats
    is_parallel: bool = False  # no copy reads another
    weight: int = 0  # the number of steps, in all copies
    is_leaf: bool = True

    @property
    def copies(self) -> int:
        return len(self.paths) or 1

    @property
    def is_layer(self) -> bool:
        op = self.steps[0].op
        is_known = self.kind == UPDATE or labels.is_layer(self.kind)
        return self.is_leaf and is_known and op is not None and labels.is_recorded(op)

    def ancestors(self) -> list[Group]:
        """Outermost first, without the root."""
        return [*self.parent.ancestors(), self.parent] if self.parent and self.parent.parent else []

    def descendants(self) -> Iterator[Group]:
        for child in self.children:
            if isinstance(child, Group):
                yield child
                yield from child.descendants()


def matches(key: str, patterns: Sequence[str]) -> bool:
    return any(key == pattern or fnmatch.fnmatchcase(key, pattern) for pattern in patterns)


def nest(subject: Subject, steps: Sequence[Step]) -> Group:
    phases = {step.origin.phase for step in steps if step.op}
    if "optimizer" in phases:
        _scope_updates(subject, steps)
    root = Group("", "", "")
    stack = [root]
    previous: tuple[Scope, ...] = ()
    phase = ""
    for index, step in enumerate(steps):
        step.index = index
        scopes = tuple(scope for scope in step.scopes if scope.path)
        if step.op and len(phases) > 1:
            phase = step.origin.phase
            scopes = (Scope(phase, PHASE), *scopes)
        if scopes != previous:
            shared = 0
            while scopes[shared:] and scopes[shared : shared + 1] == previous[shared : shared + 1]:
                shared += 1
            del stack[shared + 1 :]
            for scope in scopes[shared:]:
                is_phase = scope.kind == PHASE
                key = scope.path if is_phase or phase in ("", "forward") else f"{phase}:{scope.path}"
                group = Group(key, "" if is_phase else scope.path, scope.kind, parent=stack[-1])
                stack[-1].children.append(group)
                stack[-1].is_leaf = False
                stack.append(group)
            previous = scopes
        stack[-1].children.append(step)
        for group in stack:
            group.steps.append(step)
            group.weight += 1
    return root


def _scope_updates(subject: Subject, steps: Sequence[Step]) -> None:
    """An optimizer runs outside any module, so its ops are grouped by the layer they update."""
    layers = {
        subject.name(position): step.origin.module or subject.name(position)
        for step in reversed(steps)
        if step.op and step.origin.phase == "forward"
        for position in step.inputs
    }
    updates = [step for step in steps if step.op and step.origin.phase == "optimizer"]
    found: dict[Step, str] = {}
    for step in updates:
        names = [subject.name(position) for position in step.inputs]
        known = [layers.get(name) or layers.get(name.rpartition(".")[0]) for name in names]
        known += [found.get(source) for source in step.sources]
        if len(paths := {path for path in known if path}) == 1:
            found[step] = paths.pop()
    for step in reversed(updates):
        if step in found:
            step.scopes = (Scope(found[step], UPDATE),)
            for source in step.sources:
                if not source.inputs and not source.sources:
                    found.setdefault(source, found[step])


class Folder:
    """Keeps the first of each run of equal blocks. Their other steps become its steps' twins."""

    def __init__(self, expand: Sequence[str], distinction: Callable[[Step], object]) -> None:
        """Steps that differ in their `distinction` are not equal."""
        self._expand, self._distinction = expand, distinction
        self._numbers: dict[object, int] = {}
        self._signatures: dict[Group | Step, int] = {}
        self._first: dict[Step, Step] = {}

    def fold(self, root: Group) -> None:
        self._fold_children(root)
        for group in (root, *root.descendants()):
            group.steps = [step for step in group.steps if step not in self._first]
        for step in root.steps:
            step.sources = {self._kept(source): None for source in step.sources}

    def _kept(self, step: Step) -> Step:
        while step in self._first:
            step = self._first[step]
        return step

    def _signature(self, part: Group | Step) -> int:
        if part not in self._signatures:
            key: object
            if isinstance(part, Group):
                key = (part.kind, *map(self._signature, part.children))
            elif part.op:
                label = labels.step_label(part), part.op.kwargs.get("label"), part.op.tier
                key = (label, part.type, len(part.inputs), self._distinction(part))
            else:
                key = part
            self._signatures[part] = self._numbers.setdefault(key, len(self._numbers))
        return self._signatures[part]

    def _fold_children(self, group: Group) -> None:
        children, kept, start = group.children, [], 0
        signatures = [self._signature(child) for child in children]
        while start < len(children):
            copies = self._repeat_at(children, signatures, start)
            kept.append(self._merge(group, copies, start) if copies else children[start])
            start += sum(map(len, copies)) or 1
        group.children = kept
        for child in kept:
            if isinstance(child, Group):
                self._fold_children(child)

    def _repeat_at(
        self, children: list[Group | Step], signatures: list[int], start: int
    ) -> list[list[Group | Step]]:
        """The copies of the repeat that starts here and covers the most, if there is one."""
        best: list[list[Group | Step]] = []
        for period in range(1, min(_LONGEST_PERIOD, (len(children) - start) // 2) + 1):
            end = start + period
            if signatures[end] != signatures[start] or (best and period % len(best[0]) == 0):
                continue
            copies = [children[start:end]]
            wiring = _wiring(copies[0])
            while signatures[end : end + period] == signatures[start : start + period]:
                copy = children[end : end + period]
                if self._is_singled_out(copy) or _wiring(copy) != wiring:
                    break
                copies.append(copy)
                end += period
            is_better = len(copies) * period > sum(map(len, best))
            if is_better and len(copies) >= _least_copies(copies):
                best = copies
        follows_its_like = start > 0 and signatures[start - 1] == signatures[start]
        return [] if best and follows_its_like and self._is_singled_out(best[0]) else best

    def _is_singled_out(self, copy: Sequence[Group | Step]) -> bool:
        """Whether `expand=` names this very copy, or something in it."""
        keys = [part.key for part in copy if isinstance(part, Group)]
        return any(f"{p}.".startswith(f"{key}.") for key in keys for p in self._expand)

    def _merge(self, parent: Group, copies: list[list[Group | Step]], start: int) -> Group:
        first, *others = [_steps(copy) for copy in copies]
        is_parallel = True
        for steps in others:
            for kept, twin in zip(first, steps, strict=True):
                self._first[twin] = kept
                kept.twins += [twin, *twin.twins]
                for source in twin.sources:
                    if source.index < first[0].index:
                        kept.sources[source] = None
                    elif source.index < steps[0].index:
                        is_parallel = False
        group = copies[0][0]
        if len(copies[0]) > 1 or not isinstance(group, Group):
            group = Group(f"{parent.key}#{start}", "", REPEAT, copies[0], first, parent)
            group.is_leaf = False
            for child in copies[0]:
                if isinstance(child, Group):
                    child.parent = group
        group.paths = tuple(getattr(copy[0], "path", "") if group.path else "" for copy in copies)
        group.is_parallel, group.weight = is_parallel, len(first) * len(copies)
        return group


def _steps(parts: Sequence[Group | Step]) -> list[Step]:
    return [step for part in parts for step in (part.steps if isinstance(part, Group) else [part])]


def _wiring(parts: Sequence[Group | Step]) -> list[tuple[int, int]]:
    steps = _steps(parts)
    first = steps[0].index
    return [
        (source.index - first, step.index - first)
        for step in steps
        for source in step.sources
        if source.index >= first
    ]


def _least_copies(copies: list[list[Group | Step]]) -> int:
    """Two blocks of a list are worth folding; q, k and v, or two layers of an MLP, are not."""
    parts = copies[0]
    if all(isinstance(part, Step) or part.is_layer for part in parts):
        return 4 if len(parts) < 3 else 3 if len(parts) < 6 else 2
    paths = [part.path for copy in copies[:2] for part in copy if isinstance(part, Group)]
    return 2 if len(parts) > 1 or all(path[-1:].isdigit() for path in paths) else 3


def residual_span(step: Step) -> Step | None:
    """The step at which a residual connection starts, if `step` is the sum that ends it."""
    if not step.op or base_name(step.name) != "add" or len(step.sources) < 2:
        return None
    late, *others = sorted(step.sources, key=lambda source: -source.index)
    seen, queue = {late}, [late]
    for found in itertools.islice(queue, 400):
        if found in others:
            return found if step.origin.phase == "forward" else None
        fresh = [x for x in found.sources if x not in seen and x.index >= others[-1].index]
        seen.update(fresh)
        queue += fresh
    return None
