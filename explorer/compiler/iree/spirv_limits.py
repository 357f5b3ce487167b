"""Holds SPIR-V kernels to the limits in their own target attribute, which IREE does not.

It reads the IR of the phase `executable-targets`, as IREE prints it: one op on each line.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator

from explorer.compiler import process
from explorer.target.gpus import LOOP_LIMIT

KERNEL = re.compile(r"^( *)spirv\.func @(\S+?)\(.*\n((?:.*\n)*?)\1\}", re.M)
_LAUNCH = re.compile(
    r"(hal\.executable\.export public @(\S+) .*\n(?:.*arith\.constant.*\n)* *)"
    r"hal\.return %c(\d+), %c1, %c1 "
)
_WORKGROUP = re.compile(r'(%\w+) = (spirv\.Load "Input" %__builtin__WorkgroupId_\w+ : \S+)')
_DEFINITION = re.compile(r"(%\w+) = spirv\.([\w.]+) (.*?) :")


def within_workgroup_limit(mlir: str) -> str:
    """IREE launches all workgroups in one row, and shortens only a row of dynamic length. A fixed
    one that is too long is folded into several."""
    if not (limit := re.search(r"max_workgroup_counts = \[(\d+)", mlir)):
        return mlir
    folded: dict[str, tuple[int, int]] = {}

    def launch(found: re.Match[str]) -> str:
        count = int(found[3])
        if (rows := math.ceil(count / int(limit[1]))) <= 1:
            return found[0]
        folded[found[2]] = count, (columns := math.ceil(count / rows))
        return (
            f"{found[1]}%columns = arith.constant {columns} : index\n"
            f"        %rows = arith.constant {rows} : index\n"
            "        hal.return %columns, %rows, %c1 "
        )

    def kernel(found: re.Match[str]) -> str:
        if found[2] not in folded:
            return found[0]
        sizes = folded.pop(found[2])
        return _WORKGROUP.sub(lambda x: _unfolded(x[1], x[2], *sizes), found[0])

    mlir = _LAUNCH.sub(launch, mlir)
    mlir = KERNEL.sub(kernel, mlir) if folded else mlir
    if folded:  # it would compute only its first row
        raise process.Failed(f"error: {min(folded)} has more workgroups than the device allows")
    return mlir


def _unfolded(id: str, load: str, count: int, columns: int) -> str:
    """Defines `id` as the place in the long row. The last row's spare workgroups do nothing."""
    n = f"%fold_{id[1:]}"
    lines = f"""{n} = {load}
{n}_x = spirv.CompositeExtract {n}[0 : i32] : vector<3xi32>
{n}_y = spirv.CompositeExtract {n}[1 : i32] : vector<3xi32>
{n}_columns = spirv.Constant {columns} : i32
{n}_before = spirv.IMul {n}_y, {n}_columns : i32
{n}_place = spirv.IAdd {n}_before, {n}_x : i32
{n}_count = spirv.Constant {count} : i32
{n}_is_spare = spirv.UGreaterThanEqual {n}_place, {n}_count : i32
spirv.mlir.selection {{
  spirv.BranchConditional {n}_is_spare, ^spare, ^needed
^spare:
  spirv.Return
^needed:
  spirv.mlir.merge
}}
{n}_0 = spirv.Constant 0 : i32
{id} = spirv.CompositeConstruct {n}_place, {n}_0, {n}_0 : (i32, i32, i32) -> vector<3xi32>"""
    return lines.replace("\n", "\n" + 12 * " ")


def within_loop_limit(mlir: str) -> str:
    """Refuses a kernel whose loops may turn more often than the driver lets them."""
    limit = re.search(rf"{re.escape(LOOP_LIMIT)} = (\d+)", mlir)
    for kernel in KERNEL.finditer(mlir):
        turns, _ = _Loops().turns(iter(kernel[3].splitlines()))
        if limit and turns >= int(limit[1]):
            needed = "a dynamic number" if turns == math.inf else f"{turns:,.0f}"
            raise process.Failed(
                f"error: this driver ends a kernel's loops after {int(limit[1]):,} turns, and it "
                f"may need {needed}; a newer Mesa has no such limit"
            )
    return mlir


class _Loops:
    """An upper bound on one thread's turns. What it cannot follow is infinite."""

    def __init__(self) -> None:
        self._defined: dict[str, tuple[str, list[str]]] = {}

    def turns(self, lines: Iterator[str]) -> tuple[float, str]:
        """Of the loops in these lines, and the counter that the last branch goes back with."""
        total, counter = 0.0, ""
        for line in lines:
            if "spirv.mlir.loop" in line:
                total += self._loop(iter(_region(line, lines)))
            elif found := re.search(r"spirv\.Branch \^bb1\((%\w+)", line):
                counter = found[1]
            elif found := _DEFINITION.search(line):
                self._defined[found[1]] = found[2], found[3].split(", ")
        return total, counter

    def _loop(self, lines: Iterator[str]) -> float:
        head = "".join(itertools.takewhile(lambda x: "BranchConditional" not in x, lines))
        test = re.search(r"spirv\.[SU]LessThan (%\w+), (%\w+)", head)
        if not test:
            return math.inf
        for argument in re.findall(r"(%\w+): ", head):
            self._defined.pop(argument, None)  # an earlier region may have used the name
        end = self._most(test[2])
        inner, counter = self.turns(lines)
        op, terms = self._defined.get(counter, ("", []))
        if op != "IAdd" or terms[0] != test[1]:
            return math.inf
        if self._counts_workgroups(terms[1]):
            count = 1.0  # there are as many workgroups as it has steps
        elif step := self._constant(terms[1]):
            count = math.inf if end == math.inf else math.ceil(end / step)
        else:
            return math.inf
        return (count + 1) * (inner + 1)  # the turn that leaves a loop counts too

    def _constant(self, value: str) -> int | None:
        op, terms = self._defined.get(value, ("", []))
        return int(terms[0]) if op == "Constant" and terms[0].isdigit() else None

    def _most(self, value: str) -> float:
        op, terms = self._defined.get(value, ("", []))
        if op in ("GL.SMin", "GL.UMin"):
            return min(map(self._most, terms))
        if op == "Select":
            return max(map(self._most, terms[1:]))
        return math.inf if (constant := self._constant(value)) is None else constant

    def _counts_workgroups(self, value: str) -> bool:
        op, terms = self._defined.get(value, ("", []))
        if op == "Load":
            return "NumWorkgroups" in terms[0]
        passes_on = op in ("IMul", "CompositeExtract")
        return passes_on and any(self._counts_workgroups(x.partition("[")[0]) for x in terms)


def _region(opening: str, lines: Iterator[str]) -> list[str]:
    closing = opening.removesuffix(opening.lstrip()) + "}"
    return list(itertools.takewhile(lambda line: not line.startswith(closing), lines))
