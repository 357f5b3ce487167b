"""Keeps the threads of IREE's SPIR-V kernels from racing each other.

Where a kernel holds several ops, IREE may keep one's result in workgroup memory, and share out
the next among the threads in another way. A thread then reads what another has yet to write.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from explorer.compiler.iree.spirv_limits import KERNEL

_BARRIER = (
    "spirv.ControlBarrier <Workgroup>, <Workgroup>, <AcquireRelease|UniformMemory|WorkgroupMemory>"
)
_SHARED_ACCESS = re.compile(r'spirv\.(Load|Store) "Workgroup"')
_ANY_ACCESS = re.compile(r'spirv\.(Load|Store) "(?:StorageBuffer|Workgroup)"')
_OWN_TO_A_THREAD = re.compile(r'InvocationId|spirv\.Load "Function"')
_VALUE = re.compile(r"%\w+")
_DEFINITION = re.compile(r"(%\w+) = spirv\.(\w+) (.*)")
_READS_MEMORY = re.compile(r'Load "(?!Input|PushConstant)|Atomic|Variable')
_PLAIN_SELECTION = re.compile(
    r"spirv\.mlir\.selection \{ spirv\.BranchConditional %\w+, \^bb1, \^bb2 .*\^bb1:.* "
    r"spirv\.Branch \^bb2 .*\^bb2:  // 2 preds: \^bb0, \^bb1 spirv\.mlir\.merge"
)


def with_barriers(mlir: str) -> str:
    """Takes the IR of the phase `executable-targets`, with one op on each line."""

    alone = set(re.findall(r'ExecutionMode @(\S+) "LocalSize", 1, 1, 1\b', mlir))

    def kernel(found: re.Match[str]) -> str:
        if found[2] in alone or "ControlBarrier" in found[0] or not _shares_cells(found[3]):
            return found[0]
        # All the threads may add to one cell of a result. They must then load before any stores.
        access = _ANY_ACCESS if _updates_memory(found[3], "StorageBuffer") else _SHARED_ACCESS
        lines = list(_guarded(found[3].splitlines(), set(), access))
        if lines.count(_BARRIER) < 2:  # the first has nothing to wait for
            return found[0]
        return found[0].replace(found[3], "\n".join([*lines, ""]))

    return KERNEL.sub(kernel, mlir) if _SHARED_ACCESS.search(mlir) else mlir


def _shares_cells(body: str) -> bool:
    """Not so if each array in workgroup memory is reached through one pointer, which counts through
    all the threads. A convolution keeps its sum in that way, and barriers would slow it tenfold."""
    made = {x[1]: (x[2], _VALUE.findall(x[3])) for x in _DEFINITION.finditer(body)}
    threads = {id for id, (_, operands) in made.items() if "LocalInvocationId" in str(operands)}
    axes = {id for id, (_, operands) in made.items() if threads.intersection(operands)}

    def terms(value: str) -> list[str]:
        """The values that it is a weighted sum of."""
        op, operands = made.get(value, ("Constant", []))
        is_sum = op == "IAdd" or (op == "IMul" and any(x.startswith("%cst") for x in operands))
        found = [term for x in operands for term in terms(x)] if is_sum else [value]
        return [term for term in found if not term.startswith("%cst")]

    arrays = set()
    for pointer in set(re.findall(r'"Workgroup" (%\w+)', body)):
        op, operands = made.get(pointer, ("", []))
        if op != "AccessChain" or sorted(terms(operands[-1])) != sorted(axes):
            return True
        if (array := operands[0].partition("_addr")[0]) in arrays:
            return True
        arrays.add(array)
    return False


def without_twin_threads(mlir: str) -> str:
    """IREE may give a workgroup an axis that the kernel never reads. The threads along it all do
    the same work, and where that adds to memory, they add several times."""
    for kernel in KERNEL.finditer(mlir):
        body = kernel[3]
        if re.search("GlobalInvocationId|LocalInvocationIndex", body) or not _updates_memory(body):
            continue
        ids = re.findall(r'(%\w+) = spirv\.Load "Input" %__builtin__LocalInvocationId', body)
        read = {axis for id in ids for axis in re.findall(rf"Extract {id}\[(\d)", body)}
        mode = f'ExecutionMode @{kernel[2]} "LocalSize", '
        if found := re.search(re.escape(mode) + r"(\d+), (\d+), (\d+)", mlir):
            sizes = (n if str(axis) in read else "1" for axis, n in enumerate(found.groups()))
            mlir = mlir.replace(found[0], mode + ", ".join(sizes))
    return mlir


def _updates_memory(body: str, kind: str = "StorageBuffer|Workgroup") -> bool:
    """Whether the kernel reads an array that it also writes."""
    arrays: dict[str, str] = {}
    touched: dict[str, set[str | None]] = {"Load": set(), "Store": set()}
    for line in body.splitlines():
        if found := re.search(r"(%\w+) = spirv\.AccessChain (%\w+)", line):
            arrays[found[1]] = found[2]
        elif found := re.search(rf'spirv\.(Load|Store) "(?:{kind})" (%\w+)', line):
            touched[found[1]].add(arrays.get(found[2]))
    return bool(touched["Load"] & touched["Store"])


def _guarded(lines: list[str], divergent: set[str], access: re.Pattern[str]) -> Iterator[str]:
    """Every thread must reach a barrier, so none goes into a region that only some of them run.

    `divergent` holds the values that may differ from thread to thread.
    """
    for statement in _statements(lines):
        if len(statement) > 1 and _is_uniform(statement[1:-1], set(divergent)):
            inside = _guarded(statement[1:-1], set(divergent), access)
            yield from (statement[0], *inside, statement[-1])
        elif any(map(access.search, statement)):
            for part in _split(statement):
                yield from (_BARRIER, *part) if any(map(access.search, part)) else part
        else:
            yield from statement
        _follow(statement[0], divergent)


def _split(statement: list[str]) -> list[list[str]]:
    """IREE joins the ops that the same threads run into one selection. This parts them again."""
    head, tail = statement[:3], statement[-4:]
    if not _PLAIN_SELECTION.match(" ".join(line.strip() for line in head + tail)):
        return [statement]
    body = [part for inner in _statements(statement[3:-4]) for part in _split(inner)]
    parts: list[list[str]] = [[]]
    repeatable: list[str] = []  # definitions that a later part can have again
    unrepeatable: set[str] = set()
    for place, inner in enumerate(body):
        has_access = any(map(_SHARED_ACCESS.search, parts[-1]))
        later = (x for rest in body[place:] for line in rest for x in _VALUE.findall(line))
        if has_access and unrepeatable.isdisjoint(later):
            parts.append(list(repeatable))
        parts[-1] += inner
        if inner[0].lstrip().startswith("%"):
            defined, _, rest = inner[0].partition("=")
            is_pure = len(inner) == 1 and not _READS_MEMORY.search(rest)
            if is_pure and unrepeatable.isdisjoint(_VALUE.findall(rest)):
                repeatable += inner
            else:
                unrepeatable.update(_VALUE.findall(defined))
    return [[*head, *part, *tail] for part in parts]


def _statements(lines: list[str]) -> Iterator[list[str]]:
    """Each a line, or all the lines of a loop or a selection."""
    remaining = iter(lines)
    for line in remaining:
        statement = [line]
        if re.search(r"spirv\.mlir\.(loop|selection)", line):
            closing = line.removesuffix(line.lstrip()) + "}"
            while not statement[-1].startswith(closing):
                statement.append(next(remaining))
        yield statement


def _is_uniform(region: list[str], divergent: set[str]) -> bool:
    """Whether all threads take the region's branch alike."""
    for line in region:
        _follow(line, divergent)
        if "spirv.BranchConditional" in line:
            return _VALUE.findall(line)[0] not in divergent
        if "spirv.Branch " in line and divergent.intersection(_VALUE.findall(line)[:1]):
            return False  # a loop whose counter starts from the thread's number
    return False


def _follow(line: str, divergent: set[str]) -> None:
    values = _VALUE.findall(line)
    if line.lstrip().startswith("^"):  # a loop's counter, and what the loop carries
        divergent.update(values[1:])
    elif line.lstrip().startswith("%"):
        is_region = "spirv.mlir.loop" in line or "spirv.mlir.selection" in line
        if is_region or _OWN_TO_A_THREAD.search(line) or divergent.intersection(values[1:]):
            divergent.add(values[0])
