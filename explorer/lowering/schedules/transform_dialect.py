"""Prints a schedule as a script of MLIR's transform dialect, and reads a script's pick back.

A script finds its op by attributes such as `{explorer.op = "aten.mm"}`, and runs once for each.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from explorer.errors import ScheduleError
from explorer.lowering import syntax
from explorer.lowering.schedules.model import LoopNest, Pick, ScheduleStep
from explorer.lowering.schedules.tiling import tilings

# These mark the last elementwise consumer of the picked op, and all the ops that feed it.
LAST_CONSUMER, PRODUCER = "explorer.last_consumer", "explorer.producer"
GENERALIZED = "explorer.generalized"  # an op that is made generic loses its other attributes
_ENTRY = r'explorer\.(op|module|line|file)\s*=\s*(?:"([^"]*)"|(\d+)(?:\s*:\s*i64)?)'
PICK = re.compile(rf"\{{\s*{_ENTRY}(?:\s*,\s*{_ENTRY})*\s*\}}")
_ANY_OP = {"op": "*"}
_FOR = '!transform.op<"scf.for">'

_TIDY = """
  // Keeps vectors in registers across the innermost loop, and multiplies by outer products.
  transform.named_sequence @tidy(%root: !op {transform.readonly}) {
    %functions = transform.structured.match ops{["func.func"]} in %root : (!op) -> !op
    transform.apply_patterns to %functions {
      transform.apply_patterns.vector.reduction_to_contract
      transform.apply_patterns.vector.transfer_permutation_patterns
      transform.apply_patterns.vector.lower_masked_transfers
      transform.apply_patterns.canonicalization
    } : !op
    transform.apply_cse to %functions : !op
    %loops = transform.structured.match ops{["scf.for"]} in %functions : (!op) -> !op
    transform.apply_licm to %loops : !op
    transform.loop.hoist_loop_invariant_subsets %loops : !op
    transform.apply_patterns to %functions {
      transform.apply_patterns.vector.lower_contraction lowering_strategy = outerproduct
      transform.apply_patterns.canonicalization
    } : !op
    transform.yield
  }"""


def script(pick: Pick, steps: Sequence[ScheduleStep], nest: LoopNest | None = None) -> str:
    """Returns the script. Given the op's `nest`, it fits its sizes and rejects bad steps."""
    body, is_vectorized = list(_Writer(pick, nest).lines(steps)), _has(steps, "vectorize")
    body += ["transform.include @tidy failures(propagate) (%root) : (!op) -> ()"] * is_vectorized
    return "\n".join(
        [
            "!op = !transform.any_op",
            "module attributes {transform.with_named_sequence} {",
            "  transform.named_sequence @__transform_main(%root: !op {transform.readonly}) {",
            *(f"    {line}" for line in (*body, "transform.yield")),
            "  }" + _TIDY * is_vectorized,
            "}",
        ]
    )


def pick_in(text: str) -> Pick | None:
    """Returns the script's `Pick`, or None if it matches ops without our attributes."""
    picks = {_pick(found[0]) for found in PICK.finditer(re.sub(r"(?m)^\s*//.*", "", text))}
    if len(picks) > 1:
        raise ScheduleError("A script picks by one set of attributes. Give a list of scripts.")
    return next(iter(picks), None)


def _pick(attributes: str) -> Pick:
    def unescaped(text: str) -> str:
        data = re.sub(rb"\\([0-9A-F]{2})", lambda x: bytes.fromhex(x[1].decode()), text.encode())
        return data.decode(errors="replace")

    entries = re.findall(_ENTRY, attributes)
    given = {name: int(number) if number else unescaped(text) for name, text, number in entries}
    return Pick() if given == _ANY_OP else Pick(**given)  # type: ignore[arg-type]


def _has(steps: Sequence[ScheduleStep], name: str) -> bool:
    return any(step.name == name for step in steps)


class _Writer:
    """Writes the steps. `%opN` is the op after step N, and `loop` the innermost loop around it."""

    def __init__(self, pick: Pick, nest: LoopNest | None) -> None:
        entries = (
            f"explorer.{name} = {value if isinstance(value, int) else syntax.quoted(value)}"
            for name, value in (pick.given or _ANY_OP).items()
        )
        self.attributes, self.nest = f"{{{', '.join(entries)}}}", nest
        self.has_windows = nest.has_windows if nest else "conv" in (pick.op or "")
        self.op, self.loop, self.number, self.tile = "%op0", "", 0, list[int | None]()
        self.ragged: list[str] = []  # loops whose last tile may be smaller, outermost first
        self.is_lost = False  # unrolling replaces all that is in the loop

    def lines(self, steps: Sequence[ScheduleStep]) -> Iterator[str]:
        yield self._match("%op0", self.attributes)
        states = tilings(steps, self.nest) if self.nest else None
        for self.number, step in enumerate(steps, 1):
            if states and (state := next(states)):
                self.tile = [state.tile[loop] for loop in state.order]
                if step.name == "tile":
                    made = enumerate(loop for loop in state.order if state.steps[loop])
                    loops = [n for n, loop in made if loop in state.ragged]
                    self.ragged += [f"%loops{self.number}#{n}" for n in loops]
            self.unrolls_later = _has(steps[self.number :], "unroll")
            yield f"// {step}"
            if self.is_lost and step.name != "unroll":
                self.op, self.is_lost = f"%copies{self.number}", False
                yield self._match(self.op, self.attributes)
            yield from getattr(self, f"_{step.name}")(step)

    def _match(self, name: str, attributes: str, scope: str = "%root") -> str:
        return f"{name} = transform.structured.match attributes {attributes} in {scope} {_to(1)}"

    def _advance(self) -> tuple[str, str]:
        before, self.op = self.op, f"%op{self.number}"
        return before, self.op

    def _sizes(self, step: ScheduleStep) -> list[int]:
        sizes = list(step.numbers)
        if self.nest is None:
            old = self.tile + [None] * (len(sizes) - len(self.tile))
            self.tile = [(sizes[n : n + 1] or [0])[0] or size for n, size in enumerate(old)]
        while not sizes[-1]:
            sizes.pop()
        return sizes

    def _tile_op(self, op: str, result: str, step: ScheduleStep) -> str:
        sizes = self._sizes(step)
        count = len(list(filter(None, sizes)))
        self.loop = f"%loops{self.number}#{count - 1}"
        return (
            f"{result}, %loops{self.number}:{count} = transform.structured.tile_using_for {op} "
            f"tile_sizes {sizes} {_to(count + 1)}"
        )

    def _tile(self, step: ScheduleStep) -> Iterator[str]:
        yield self._tile_op(*self._advance(), step)

    def _parallelize(self, step: ScheduleStep) -> Iterator[str]:
        (before, after), self.loop = self._advance(), ""
        yield (
            f"{after}, %threads{self.number} = transform.structured.tile_using_forall {before} "
            f"tile_sizes {self._sizes(step)} {_to(2)}"
        )

    def _interchange(self, step: ScheduleStep) -> Iterator[str]:
        (before, after), generic = self._advance(), f"%generic{self.number}"
        if self.nest is None:
            self.tile = [(self.tile[n : n + 1] or [None])[0] for n in step.numbers]
        yield f"{generic} = transform.structured.generalize {before} {_to(1)}"
        order = f"iterator_interchange = {list(step.numbers)}"
        yield f"{after} = transform.structured.interchange {generic} {order} {_to(1)}"
        yield f'transform.annotate {after} "{GENERALIZED}" : !op'
        self.attributes = f"{{{GENERALIZED}}}"

    def _fuse(self, step: ScheduleStep) -> Iterator[str]:
        yield self._match("%consumer", f"{{{LAST_CONSUMER}}}")
        yield self._match("%producers", f"{{{PRODUCER}}}")
        yield self._tile_op("%consumer", "%tiled", step)
        yield (
            "%fused, %loop = transform.structured.fuse_into_containing_op %producers into "
            f"{self.loop} : (!op, !op) -> (!op, !op)"
        )
        yield "transform.apply_patterns to %root { transform.apply_patterns.tensor.fold_tensor_empty } : !op"  # noqa: E501
        self.loop = "%loop"
        yield self._match(self._advance()[1], self.attributes, "%loop")

    def _pack(self, step: ScheduleStep) -> Iterator[str]:
        (before, after), n, (operand,) = self._advance(), self.number, step.numbers
        elements = [x.element for x in self.nest.operands] if self.nest else ["f32"] * 3
        zeros = ", ".join(f"{'0.0' if 'f' in x else '0'} : {x}" for x in elements)
        yield (
            f"{after}, %pad{n}, %unused{n} = transform.structured.pad {before} {{pack_paddings = "
            f'{[0] * operand + [1]}, padding_values = [{zeros}], copy_back_op = "none"}} {_to(3)}'
        )
        copy = "transform.structured.rewrite_in_destination_passing_style"
        yield f"%copy{n} = {copy} %pad{n} {_to(1)}"

    def _unroll(self, step: ScheduleStep) -> Iterator[str]:
        if not self.loop:
            raise step.error("It unrolls the innermost loop of the tile() before it.")
        yield f"transform.loop.unroll {self.loop} {{factor = {step.numbers[0]}}} : !op"
        self.loop, self.is_lost, self.ragged = "", True, []

    def _vectorize(self, step: ScheduleStep) -> Iterator[str]:
        if self.has_windows:  # only a convolution along one axis can be vectorized
            before, after = self._advance()
            yield f"{after} = transform.structured.decompose {before} {_to(1)}"
        elif self.ragged and not self.unrolls_later:  # peeling would replace the loop to unroll
            yield from self._peel()
        is_known = self.tile and None not in self.tile and not self.has_windows
        sizes = f" vector_sizes {self.tile}" if is_known else ""
        yield f"transform.structured.vectorize {self.op}{sizes} : !op"

    def _peel(self) -> Iterator[str]:
        """Gives each last, smaller tile a loop of its own, so that the others need no masks."""
        for n, loop in enumerate(reversed(self.ragged)):
            yield f"%for{n} = transform.cast {loop} : !op to {_FOR}"
            yield f"%peeled{n}:2 = transform.loop.peel %for{n} : ({_FOR}) -> (!op, !op)"
        patterns = "{ transform.apply_patterns.canonicalization }"
        yield f"transform.apply_patterns to %root {patterns} : !op"
        yield self._match(self._advance()[1], self.attributes)


def _to(count: int) -> str:
    return f": (!op) -> {'!op' if count == 1 else '(' + ', '.join(['!op'] * count) + ')'}"
