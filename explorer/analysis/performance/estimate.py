"""What llvm-mca expects of a kernel's hot loop, with all its data in the L1 cache."""

from __future__ import annotations

import collections
import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from explorer.analysis.ir.stage_ir import StageIr
from explorer.analysis.ir.stage_text import short_name
from explorer.analysis.kernels.dispatches import Dispatch, Dispatches
from explorer.analysis.performance import instruction_sets
from explorer.analysis.performance.instruction_sets import InstructionSet
from explorer.analysis.tables import Table, Tabular, plural
from explorer.compiler import llvm_tools, process
from explorer.errors import ExplorerError

_ITERATIONS = 100  # that are simulated, so that the start counts for little
_NEAR = 0.85  # of the cycles: what is this busy is the limit
_LABEL = re.compile(r"\.LBB\w+")
_WHOLE_VECTORS = "vsetivli zero, 8, e32, m1, ta, ma"


class _Simulation(NamedTuple):
    cycles: float
    ports: dict[str, float]  # the cycles for which each is busy
    users: dict[str, str]  # the instruction that keeps each port busiest
    issue: float  # the cycles that it takes to issue the micro-ops


@dataclass(frozen=True, repr=False)
class Estimate(Tabular):
    """The cost of one iteration of a hot loop. A kernel with no loop counts as one iteration."""

    kernel: str
    processor: str
    lines: range  # of the stage
    instructions: dict[str, int]
    cycles: float
    ports: dict[str, float]  # the cycles for which each is busy
    limit: str  # the busiest port, or else what holds the loop up
    flops: int
    share_of_peak: float  # of a loop of nothing but the widest multiply-adds of f32
    users: dict[str, str]  # the instruction that keeps each port busiest

    def table(self) -> Table:
        busy = collections.defaultdict[str, list[float]](list)
        for port in sorted(self.users, key=lambda port: -self.ports[port]):
            busy[self.users[port]].append(self.ports[port])
        mix = ", ".join(f"{count} {name}" for name, count in list(self.instructions.items())[:8])
        limit = f"the units that run {user}" if (user := self.users.get(self.limit)) else self.limit
        return Table(
            f"{self.cycles:.3g} cycles per iteration, {self.share_of_peak:.0%} of peak, "
            f"limited by {limit}",
            ("instruction", ">execution units", ">busy cycles", ">share"),
            [
                (user, len(own), f"{own[0]:.3g}", f"{own[0] / self.cycles:.0%}")
                for user, own in busy.items()
            ],
            [
                f"Lines {self.lines[0]} to {self.lines[-1]}, in {short_name(self.kernel)}: "
                f"{plural(sum(self.instructions.values()), 'instruction')} and "
                f"{plural(self.flops, 'FLOP')} per iteration ({mix}).",
                f"By llvm-mca's model of {self.processor}, with all data in the L1 cache.",
            ],
        )


def estimate(stage: StageIr, wanted: Any) -> Estimate:
    target = stage.program.target
    if stage.spec.language != "asm":
        raise ExplorerError(
            'estimate() reads a processor\'s assembly. Use stages["asm"], on a CPU.'
        )
    if (machine := instruction_sets.of(target)) is None:
        raise ExplorerError(
            f"Code for {target.name} is compiled again to run, so it has no cycles."
        )
    dispatch = Dispatches(stage.program).find(wanted)
    lines = _hot_loop(stage, dispatch, machine)
    body = _instructions(stage, lines)
    flops, setting = _flops(stage, lines, machine)
    found = _simulated((*filter(None, [setting]), *body), machine)
    port = max(found.ports, key=found.ports.__getitem__, default="")
    if port and found.ports[port] >= _NEAR * found.cycles:
        limit = port
    elif found.issue >= _NEAR * found.cycles:
        limit = "how many instructions start in a cycle"
    else:
        limit = "waiting for earlier results"
    mix = dict(collections.Counter(line.split()[0] for line in body).most_common())
    share = flops / found.cycles / _peak(machine)
    return Estimate(
        dispatch.kernel,
        machine.processor,
        lines,
        mix,
        found.cycles,
        found.ports,
        limit,
        flops,
        share,
        found.users,
    )


def _hot_loop(stage: StageIr, dispatch: Dispatch, machine: InstructionSet) -> range:
    """Returns the densest of the innermost loops that have much arithmetic. The most is not enough:
    an activation can have more than the matmul before it, and runs far less often."""
    text = stage.text
    spans = (
        [text.kernels[dispatch.kernel]]
        if dispatch.kernel in text.kernels
        else text.kernels.values()
    )
    loops = [loop for first, last in spans for loop in _innermost(text.lines, first, last)]
    own = [x for x in loops if any(set(dispatch.handles) & set(text.handles[n - 1]) for n in x)]
    whole = [range(first, last + 1) for first, last in spans]
    if not (candidates := own or loops or whole):
        raise ExplorerError(f"The assembly has no code for {dispatch.name}.")
    flops = {x: _flops(stage, x, machine)[0] for x in candidates}
    busy = (x for x in candidates if 3 * flops[x] >= max(flops.values()))
    return max(busy, key=lambda x: (flops[x] / max(len(_instructions(stage, x)), 1), len(x)))


def _innermost(lines: Sequence[str], first: int, last: int) -> list[range]:
    """Returns the lines from each label to a branch back to it, with no such pair between."""
    labels, loops = {}, list[range]()
    for number in range(first, last + 1):
        if label := _LABEL.search(line := lines[number - 1].partition("# ")[0]):
            if line.startswith(label[0]):
                labels[label[0]] = number
            elif label[0] in labels and not (loops and loops[-1].start > labels[label[0]]):
                loops.append(range(labels[label[0]], number + 1))
    return loops


def _instructions(stage: StageIr, numbers: range) -> list[str]:
    lines = (stage.text.lines[number - 1] for number in numbers)
    return [x.strip() for x in lines if re.match(r" +[a-z]", x)]


def _flops(stage: StageIr, numbers: range, machine: InstructionSet) -> tuple[int, str]:
    """Returns the FLOPs of these lines, and the RISC-V `vset` instruction before them, if any."""
    earlier = (stage.text.lines[n - 1].strip() for n in range(numbers.start, 0, -1))
    flops, setting = 0, (first := next((x for x in earlier if x.startswith("vset")), ""))
    for line in _instructions(stage, numbers):
        setting = line if line.startswith("vset") else setting
        flops += machine.flops(line, setting)
    return flops, first


@functools.cache
def _peak(machine: InstructionSet) -> float:
    """Returns the processor's peak FLOPs per cycle."""
    body = [machine.multiply_add.format(register) for register in range(14)]
    setting = [_WHOLE_VECTORS] * machine.multiply_add.startswith("vfmacc")
    flops = sum(machine.flops(line, _WHOLE_VECTORS) for line in body)
    return flops / max(_simulated((*setting, *body), machine).ports.values())


def _simulated(body: Sequence[str], machine: InstructionSet) -> _Simulation:
    command = [llvm_tools.tool("llvm-mca"), *machine.options, f"-iterations={_ITERATIONS}", "-json"]
    command += ["-skip-unsupported-instructions=any", "-instruction-info=false"]
    try:
        report = json.loads(process.output_of(command, "\n".join(body) + "\n"))
    except process.Failed as failure:
        raise ExplorerError(f"llvm-mca cannot model {machine.processor}: {failure}") from None
    region, names = report["CodeRegions"][0], report["TargetInfo"]["Resources"]
    summary, whole = region["SummaryView"], len(region["Instructions"])
    ports, users = dict[str, float](), collections.defaultdict[str, Any](collections.Counter)
    for x in region["ResourcePressureView"]["ResourcePressureInfo"]:
        port = re.sub(r"[\x00-\x1f]", lambda x: str(ord(x[0])), names[x["ResourceIndex"]])
        if x["InstructionIndex"] == whole:
            ports[port] = x["ResourceUsage"]
        else:
            mnemonic = region["Instructions"][x["InstructionIndex"]].split()[0]
            users[port][mnemonic] += x["ResourceUsage"]
    busiest = {port: each.most_common(1)[0][0] for port, each in users.items()}
    issue = summary["TotaluOps"] / summary["DispatchWidth"] / _ITERATIONS
    return _Simulation(summary["TotalCycles"] / _ITERATIONS, ports, busiest, issue)
