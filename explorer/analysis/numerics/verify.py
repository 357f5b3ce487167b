"""Compares a program with eager PyTorch or with another program, and finds where they diverge."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from explorer.analysis.numerics import nans
from explorer.analysis.numerics.closeness import Gap, Tolerance, gap, judged, tolerance_for
from explorer.analysis.numerics.edit_bisection import BY_HAND, GuiltyEdit, Outputs
from explorer.analysis.numerics.layers import LayerErrors, layer_errors
from explorer.analysis.numerics.reference import Reference
from explorer.analysis.numerics.sides import Side, is_narrow
from explorer.analysis.tables import Table, Tabular
from explorer.errors import ExplorerError
from explorer.graph import Graph, Op, Source, Tier, Value, dtype_name, fingerprint
from explorer.graph.names import few
from explorer.recording import torch_private

_STEP_FUNCTIONS = "aten.round", "aten.floor", "aten.ceil", "aten.trunc"


class Finding(NamedTuple):
    op: Op
    error: float | None
    sentence: str
    step: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Verification(Tabular):
    """True if every output agrees, up to rounding. Writes to buffers and inputs are outputs too."""

    labels: tuple[str, str]
    _outputs: Sequence[tuple[str, torch.Tensor, torch.Tensor, Tolerance]]
    _sides: tuple[Side, Side] | None = None  # if both run one graph
    _tolerance: Tolerance | None = None
    _model: Reference | None = None  # if it is the user's callable that gave the expected outputs
    _single_use: str = ""
    _unlike: tuple[Side, Side] | None = None  # if they run different graphs
    # For opened MLIR: its table of sources, and what finds the changes that moved its results.
    _edits: tuple[Graph, Callable[..., list[GuiltyEdit]]] | None = None

    @functools.cached_property
    def outputs(self) -> list[Gap]:
        constants = self._model.constants if self._model else {}
        return self._gaps([expected for _, _, expected, _ in self._outputs]) + [
            Gap(name, False, math.inf, math.inf, f"is {ours}, not {theirs}")
            for name, (ours, theirs) in constants.items()
        ]

    @property
    def actual(self) -> list[tuple[str, torch.Tensor]]:
        """The name and the value of each output of the program that was checked."""
        return [(name, actual) for name, actual, *_ in self._outputs]

    def _gaps(self, expected: Sequence[Any]) -> list[Gap]:
        with torch_private.plain_eager():
            gaps = [
                gap(name, actual, wanted, self._tolerance or usual)
                for (name, actual, _, usual), wanted in zip(self._outputs, expected, strict=True)
            ]
            if self._tolerance or not self._sides or all(found.ok for found in gaps):
                return gaps
            return self._with_rounding_forgiven(self._sides[0], gaps, expected)

    def _with_rounding_forgiven(
        self, side: Side, gaps: list[Gap], expected: Sequence[Any]
    ) -> list[Gap]:
        """A deep model magnifies rounding until it can hide a wrong op. So an output is forgiven
        only if each op behind it is right by itself."""
        if side.yardsticks is None:
            return gaps
        rows = zip(gaps, self._outputs, expected, side.yardsticks, strict=True)
        verdicts = [
            judged(found, (actual, wanted), *yardstick, usual)
            for found, (_, actual, _, usual), wanted, yardstick in rows
        ]
        pairs = zip(side.graph.outputs, gaps, verdicts, strict=True)
        forgiven = [output for output, found, verdict in pairs if verdict.ok and not found.ok]
        if any(op.handle in self._wrong_ops for op in side.graph.ancestors(forgiven)):
            return [replace(x, ok=found.ok) for x, found in zip(verdicts, gaps, strict=True)]
        return verdicts

    @functools.cached_property
    def _wrong_ops(self) -> dict[int, Finding]:
        """The ops whose result is wrong for their own operands, by handle."""
        with torch_private.plain_eager():
            return {
                op.handle: _diverging(side, op, found)
                for side in self._sides or ()
                for op, found in side.wrong_ops(self._tolerance)
            }

    @functools.cached_property
    def _wrong_kernel(self) -> Finding | None:
        """The first wrong kernel in a graph with 16-bit floats, whose tolerance could hide it."""
        graphs = (x.graph for x in self._sides or () if any(map(is_narrow, x.graph.values())))
        ops = (op for graph in graphs for op in graph.ops if op.tier is Tier.KERNEL)
        handles = () if self._tolerance else sorted(op.handle for op in ops)
        return next((self._wrong_ops[x] for x in handles if x in self._wrong_ops), None)

    @functools.cached_property
    def _against_recording(self) -> list[Gap]:
        """The gaps to the recorded ops' outputs, so no op is blamed for a change to the model."""
        if self._model is None or self._sides is None or self.ok:
            return self.outputs[: len(self._outputs)]
        return self._gaps(self._sides[1].outputs())

    @property
    def stale(self) -> tuple[str, ...]:
        """The attributes and weights in which the model now differs from the traced one."""
        if self._model is None:
            return ()
        return self._model.stale or (() if self.ok or self.op else self._model.advanced)

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs) and not self._wrong_kernel

    def __bool__(self) -> bool:
        return self.ok

    @property
    def error(self) -> float:
        """The largest absolute difference in any output."""
        return max((output.error for output in self.outputs), default=0.0)

    @property
    def op(self) -> Op | None:
        """The first op that diverges or, if both sides have the same NaN, that makes it."""
        return self._finding.op if self._finding else None

    @property
    def finding(self) -> str:
        """The sentence of the report that says what is wrong with `op`; empty if there is none."""
        found = self._finding
        return f"{found.op.name} at {found.op.source} {found.sentence}" if found else ""

    @property
    def op_error(self) -> float | None:
        return self._finding.error if self._finding else None

    @property
    def source(self) -> Source | None:
        return self.op.source if self.op else None

    @property
    def step(self) -> str | None:
        """The first pass or step of a schedule after which the result differs."""
        return self._finding.step if self._finding else None

    def within(self, rtol: float, atol: float = 0.0) -> Verification:
        """Returns the same results, judged by other tolerances."""
        if not all(isinstance(x, int | float) and x >= 0 for x in (rtol, atol)):
            raise ExplorerError(f"Tolerances are numbers from 0 up, not {rtol!r} and {atol!r}.")
        return replace(self, _tolerance=(rtol, atol))

    def by_module(self) -> LayerErrors:
        """Returns the error after each module. The two sides may differ in ops and dtypes."""
        if not (sides := self._sides or self._unlike):
            return LayerErrors(())
        ours, theirs = ((side.graph, side.values) for side in sides)
        with torch_private.plain_eager():
            return layer_errors(ours, theirs)

    def by_handle(self) -> dict[int, float]:
        """Returns the relative error of each op's results, including that of earlier ops."""
        errors: dict[int, float] = {}
        with torch_private.plain_eager():
            for op, found in self._accumulated_errors():
                errors[op.handle] = max(found.relative_error, errors.get(op.handle, 0.0))
        return errors

    def _accumulated_errors(self) -> Iterator[tuple[Op, Gap]]:
        if self._sides:
            ours, theirs = self._sides
            usual = tolerances(ours.graph)
            for op, twin in zip(ours.graph.ops, theirs.graph.ops, strict=True):
                for x, y in zip(op.results, twin.results, strict=True):
                    if x in ours.values and y in theirs.values:
                        allowed = self._tolerance or usual[x]
                        yield op, gap(op.name, ours.values[x], theirs.values[y], allowed)

    @functools.cached_property
    def _finding(self) -> Finding | None:
        if self._edits and not self.ok:
            table, culprits = self._edits
            found = culprits(self._differ([usual for *_, usual in self._outputs]))
            ops = [x for x in table.all_ops if x.results or x.name.endswith("store")]
            return next((_blamed(x, ops or table.all_ops) for x in found), None)
        if self._sides is None:
            return None
        with torch_private.plain_eager():
            if self.ok:
                return self._first_nan()
            is_faithful = all(found.ok for found in self._against_recording)
            return self._wrong_kernel if is_faithful else self._divergence(*self._sides)

    def _divergence(self, ours: Side, theirs: Side) -> Finding:
        pairs = zip(ours.graph.outputs, self._against_recording, strict=True)
        wrong = [x for x, found in pairs if not found.ok]
        suspects = {op.handle: op for op in ours.graph.ancestors(wrong)}
        findings = [x for side in (ours, theirs) for x in self._changed_ops(side, suspects)]
        findings += (x for handle, x in self._wrong_ops.items() if handle in suspects)
        if findings:
            return min(findings, key=lambda finding: finding.op.handle)
        for op, found in self._accumulated_errors():
            if not found.ok and op.handle in suspects:
                sentence = (
                    f"is the first op that diverges: its result {found.detail} (largest error "
                    f"{found.error:.3g}). It computes what eager would from its operands, so it "
                    "magnifies their rounding, or is given other weights or random numbers."
                )
                return Finding(op, found.error, sentence)
        usual = tolerances(ours.graph)
        allowed = dict.fromkeys(usual, self._tolerance) if self._tolerance else usual
        last = ours.end_of_wrong_fusion(allowed)
        cause = (
            "The fault is in how the compiler fuses it with the ops before it; try optimize=False."
        )
        if last.name.startswith(_STEP_FUNCTIONS):
            cause = (
                "Fused with the ops before it, an operand can round to the other side of a step."
            )
        sentence = (
            f"is the first op that diverges, yet it is right when all results are kept. {cause}"
        )
        return Finding(last, self.error, sentence)

    def _changed_ops(self, side: Side, suspects: Mapping[int, Op]) -> Iterator[Finding]:
        """Yields the ops whose value an edit, a pass or a schedule changed."""
        usual = tolerances(side.graph)
        differ = self._differ([usual[output] for output in side.graph.outputs])
        for culprit in (
            x for y in side.histories() for x in y.culprits(side.call.on_device, differ)
        ):
            yield _blamed(culprit, list(suspects.values()) or side.graph.ops[:1])

    def _differ(self, usual: Sequence[Tolerance]) -> Callable[[Outputs, Outputs], bool]:
        """Returns a test of whether two runs differ in one of the outputs that are wrong."""
        wrong = [index for index, found in enumerate(self._against_recording) if not found.ok]
        return lambda first, second: (
            not all(gap("", second[i], first[i], self._tolerance or usual[i]).ok for i in wrong)
        )

    def _first_nan(self) -> Finding | None:
        assert self._sides is not None
        side = self._sides[1]
        if not any(actual.isnan().any() for _, actual, *_ in self._outputs):
            return None
        graph, value = side.graph, nans.origin(side.graph, side.values)
        is_input = value in graph.inputs
        for op in graph.ancestors(graph.outputs):
            if value in (op.operands if is_input else op.results):
                origin = f" It comes from the input {graph.names[value]}." if is_input else ""
                words = "is the first op whose result has a NaN that reaches an output"
                return Finding(op, 0.0, f"{words}, on both sides.{origin}")
        return None

    def table(self) -> Table:
        verdict = "matches" if self.ok else "differs from"
        title = f"{self.labels[0]} {verdict} {self.labels[1]} (largest error {self.error:.3g})"
        rows = [
            (x.name, f"{x.error:.3g}", f"{x.relative_error:.3g}", "ok" if x.ok else x.detail)
            for x in sorted(self.outputs, key=lambda x: x.ok)
        ]
        return Table(title, ("output", ">error", ">relative", "verdict"), rows, [*self._notes()])

    def _notes(self) -> Iterator[str]:
        if self.stale:
            yield (
                f"The model is no longer the one that was traced: it differs in "
                f"{few(self.stale)}. Trace it again."
            )
        elif rejudged := [x for x in self.outputs if x.precise_errors]:
            yield self._against_float64(min(rejudged, key=lambda x: (x.ok, -x.relative_error)))
        if self.op:
            yield self.finding
            yield self.op.source.excerpt()
        elif self._model and self._model.runtime and not self.ok:
            yield (
                "The program agrees with its recorded ops in eager PyTorch. So a node was "
                f"recorded with another meaning or rounding than it has in {self._model.runtime}."
            )
        elif self._model and not self.ok and not self.stale:
            yield (
                "The program computes what was recorded, but the model now does something else. "
                "It may read a file, a clock or other state that a trace cannot see."
            )
        if self._unlike:
            yield "The two have different ops. For the error after each module, see .by_module()."
        if self._single_use:
            yield f"The program stands for one call only, because {self._single_use}."

    def _against_float64(self, found: Gap) -> str:
        assert found.precise_errors
        (ours, theirs), errors = self.labels, found.precise_errors
        return (
            f"In {found.name} the two differ by more than the tolerance. Against the recorded ops "
            f"in float64, {ours} is off by {errors[0]:.3g} and {theirs} by {errors[1]:.3g}."
        ) + " So the difference is rounding, and each op is right by itself." * self.ok


def _diverging(side: Side, op: Op, found: Gap) -> Finding:
    by = " by the kernel given for it" if op.tier is Tier.KERNEL else ""
    if not all(x in side.values for x in op.operands):
        by = " with the ops that a graph pass fused into it"
    sentence = (
        f"is the first op that diverges. Run on {side.name}{by}, its result "
        f"{found.detail} as in eager (largest error {found.error:.3g})."
    )
    if found.precise_errors:
        sentence += " Against float64 it is off by {:.3g}, and eager by {:.3g}.".format(
            *found.precise_errors
        )
    return Finding(op, found.error, sentence)


def _blamed(culprit: GuiltyEdit, suspects: Sequence[Op]) -> Finding:
    step = None if culprit.name == BY_HAND else culprit.name
    cause = f"the step {step}" if step else BY_HAND
    ops = sorted((op for op in suspects if op.handle in culprit.handles), key=lambda op: op.handle)
    if len(ops) == 1:
        sentence = f"is the first op whose value {cause} changed."
    elif ops:
        sentence = f"is the first of {len(ops)} ops whose rewrite by {cause} is wrong."
    else:
        sentence = f"gives the wrong output, after {cause} changed IR that is no op's."
    return Finding(ops[0] if ops else max(suspects, key=lambda op: op.handle), None, sentence, step)


def tolerances(graph: Graph) -> dict[Value, Tolerance]:
    found = {value: tolerance_for([value.type.dtype]) for value in graph.inputs}
    for op in graph.ops:
        inherited = [found[operand] for operand in op.operands]
        found.update((x, max([tolerance_for([x.type.dtype]), *inherited])) for x in op.results)
    return found


def _precision(graph: Graph) -> str:
    """Names the types that a graph computes in, such as "f32 and i8"."""
    dtypes = {x.type.dtype for x in graph.values()}
    held = [x for x in dtypes if x.is_floating_point or x is torch.int8]
    return " and ".join(sorted(map(dtype_name, held)))


def _in_one_dtype(*pair: torch.Tensor) -> tuple[torch.Tensor, ...]:
    dtype = torch.promote_types(*(x.dtype for x in pair))
    return tuple(x.to(dtype) for x in pair) if all(x.is_floating_point() for x in pair) else pair


def compared(
    ours: Side,
    theirs: Side,
    names: Sequence[str],
    model: Reference | None = None,
    single_use: str = "",
) -> Verification:
    """Compares two sides, with a name for each output. A `model` gives the expected outputs, and
    `theirs` then serves only to find the op."""
    graph = ours.graph
    if len(graph.outputs) != len(theirs.graph.outputs):
        raise ExplorerError(
            f"One program has {len(graph.outputs)} outputs and writes and the other has "
            f"{len(theirs.graph.outputs)}. To see how they differ, use explorer.diff."
        )
    allowed = tolerances(graph) | tolerances(theirs.graph)
    pairs = zip(graph.outputs, theirs.graph.outputs, strict=True)
    usual = [max(allowed[x], allowed[y]) for x, y in pairs]
    expected = model.outputs if model else theirs.outputs()
    actual = ours.outputs()
    if not model and _precision(graph) != _precision(theirs.graph):
        alike = list(map(_in_one_dtype, actual, expected))
        actual, expected = [x for x, _ in alike], [y for _, y in alike]
        is_quantized = "i8" in _precision(graph) + _precision(theirs.graph)
        usual = [max(x, tolerance_for([torch.bfloat16])) if is_quantized else x for x in usual]
    outputs = list(zip(names, actual, expected, usual, strict=True))
    is_one_graph = theirs.is_eager or fingerprint(graph) == fingerprint(theirs.graph)
    sides = (ours, theirs) if is_one_graph and graph.ops else None
    labels = ours.name, (model.runtime or "eager PyTorch") if model else theirs.name
    if not is_one_graph and (kinds := (_precision(graph), _precision(theirs.graph)))[0] != kinds[1]:
        labels = f"{labels[0]} in {kinds[0]}", f"{labels[1]} in {kinds[1]}"
    unlike = None if is_one_graph else (ours, theirs)
    verification = Verification(labels, outputs, sides, None, model, single_use, unlike)
    _ = verification.op  # now, while the inputs are sure to be as they were
    return verification
