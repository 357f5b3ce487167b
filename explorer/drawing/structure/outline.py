"""Nests steps in their modules, their phases of training and their helper functions."""

from __future__ import annotations

import fnmatch
import itertools
import math
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from explorer.drawing.structure import labels
from explorer.drawing.structure.plumbing import base_name, is_layer
from explorer.drawing.structure.steps import Step, Subject
from explorer.graph import Frame, Scope

# The kinds of groups that are not modules.
PHASE, UPDATE, REPEAT, FUSED = "<phase>", "<update>", "<repeat>", "<fused>"
_CONTAINER = re.compile(r"Sequential|Module(List|Dict)?")
_LEAST_STEPS_IN_A_FUNCTION = 3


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
        return self.is_leaf and (self.kind == UPDATE or is_layer(self.kind))

    @property
    def is_lowered(self) -> bool:
        """Whether its ops are those of a compiler's stage."""
        return any(step.op and not labels.is_recorded(step.op) for step in self.steps[:8])

    @property
    def is_compound(self) -> bool:
        """Whether it is a layer with its norm and activation, which papers draw as one box."""
        layers = [x for x in self.children if isinstance(x, Step) or x.is_layer]
        if not 1 < len(layers) == len(self.children) <= 3 or self.kind == REPEAT or self.is_lowered:
            return False
        first, *rest = (
            labels.role_of(labels.step_label(x) if isinstance(x, Step) else x.kind) for x in layers
        )
        is_chain = all(len(step.sources) <= 1 for step in self.steps)
        return is_chain and first == "weights" and set(rest) <= {"norm", "activation"}

    @property
    def is_container(self) -> bool:
        """Whether what it holds says more than its class does."""
        return bool(_CONTAINER.fullmatch(self.kind)) or self.is_compound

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
    if not all(labels.is_recorded(step.op) for step in steps if step.op):
        steps = _in_source_order(steps)
    if len(phases) > 1:
        steps = _with_outputs_in_their_phases(steps)
    root = Group("", "", "")
    stack = [root]
    previous: tuple[Scope, ...] = ()
    phase = ""
    for index, step in enumerate(steps):
        step.index = index
        scopes = tuple(scope for scope in step.scopes if scope.path)
        if len(phases) > 1:
            phase = step.origin.phase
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
                stack[-1].children.append(group)
                stack[-1].is_leaf = False
                stack.append(group)
            previous = scopes
        stack[-1].children.append(step)
        for group in stack:
            group.steps.append(step)
    for group in (root, *root.descendants()):
        group.weight = len(group.steps)
        own_steps = sum(isinstance(child, Step) for child in group.children)
        if own_steps >= _LEAST_STEPS_IN_A_FUNCTION and not group.is_layer and group.kind != UPDATE:
            _gather_functions(group)
    return root


def _in_source_order(steps: Sequence[Step]) -> list[Step]:
    """A compiler interleaves the ops of different modules. This puts them together again."""

    def place(step: Step) -> float:
        if step.op:
            return step.op.handle if step.op.handle >= 0 else sys.maxsize
        return -1 if step.kind == "input" else math.inf

    ordered: dict[Step, None] = {}
    stack = sorted(steps, key=place)[::-1]
    while stack:
        if waiting := [source for source in stack[-1].sources if source not in ordered]:
            stack += sorted(waiting, key=place)[::-1]
        else:
            ordered[stack.pop()] = None
    return list(ordered)


def _with_outputs_in_their_phases(steps: Sequence[Step]) -> list[Step]:
    """The loss belongs at the end of the forward pass, not after the optimizer."""
    ordered = [step for step in steps if step.kind != "output"]
    for output in (step for step in steps if step.kind == "output"):
        last = max(map(ordered.index, output.sources), default=len(ordered) - 1)
        phase = ordered[last].origin.phase
        output.origin = replace(output.origin, phase=phase)
        later = (i for i in range(last, len(ordered)) if ordered[i].origin.phase != phase)
        ordered.insert(next(later, len(ordered)), output)
    return ordered


def _call(part: Group | Step) -> tuple[Frame, str] | None:
    """The line of `forward` that called a helper function for this step, and the helper."""
    if isinstance(part, Group) or part.origin.phase == "optimizer":
        return None
    stack = part.origin.stack
    names = [frame.function for frame in stack]
    # Without a module, the stack starts with the caller of `trace`, then the traced function.
    start = max((i for i, name in enumerate(names) if name == "forward"), default=1)
    for caller, name in zip(stack[start:], names[start + 1 :], strict=False):
        if name[:1].isalpha() and not re.search("forward|wrap|inner|decorat", name):
            return caller, name
    return None


def _gather_functions(group: Group) -> None:
    children: list[Group | Step] = []
    whole = sum(step.op is not None for step in group.steps)
    for call, run in itertools.groupby(group.children, _call):
        parts = list(run)
        steps = [part for part in parts if isinstance(part, Step)]
        if call and _LEAST_STEPS_IN_A_FUNCTION <= len(steps) < whole:
            kind = f"{call[1]}()"
            key = f"{group.key}.{kind}" if group.path else kind
            parts = [Group(key, "", kind, parts, steps, group, weight=len(steps))]
        children += parts
    group.children = children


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


def is_sum(step: Step) -> bool:
    if not step.op or len(step.sources) < 2:
        return False
    return base_name(step.name) == "add" or step.op.kwargs.get("label") == "addf"


def residual_span(step: Step) -> Step | None:
    """The step at which a residual connection starts, if `step` is the sum that ends it."""
    if not is_sum(step):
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
