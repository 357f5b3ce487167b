"""Keeps the threads of IREE's SPIR-V kernels from racing each other.

Where a kernel holds several ops, IREE may keep one's result in workgroup memory, and distribute
the next among the threads in another way. A thread then reads what another has yet to write.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator
from typing import Any

from explorer.compiler.iree.spirv.kernels import (
    BRANCH,
    LOAD,
    LOOP,
    SELECTION,
    STORE,
    SpirvKernel,
    build,
    build_if,
    constant,
    constant_of,
    made_by,
    maker,
    ops_of,
    storage_class,
    variable_of,
    within,
)
from explorer.compiler.mlir_tools import bindings
from explorer.target.gpus import Gpu

_SHARED, _GLOBAL = "Workgroup", "StorageBuffer"
_MEMORY = (_SHARED, _GLOBAL)
_BARRIER = "spirv.ControlBarrier"
_THREAD_IDS = ("LocalInvocationId", "GlobalInvocationId", "LocalInvocationIndex")


def drop_twin_threads(kernel: SpirvKernel, gpu: Gpu) -> None:
    """Leaves one thread along each axis that the kernel, or one stage of it, never reads.

    The threads along it all do the same work, so an addition to memory happens several times.
    """
    if any(map(kernel.loads_of, _THREAD_IDS[1:])) or not _updates(kernel.function, _MEMORY):
        return
    ids = collections.defaultdict(list)
    for id in _thread_axes(kernel):
        ids[id.owner.attributes["indices"][0].value].append(id)
    kernel.resize_workgroup([n if d in ids else 1 for d, n in enumerate(kernel.workgroup_size)])
    for axis in [] if kernel.ops(_BARRIER) else sorted(ids):
        along_axis = _divergent_values(kernel, ids[axis])
        for stage in list(_ops_of_all_threads(kernel.function, _divergent_values(kernel))):
            is_whole = len(stage.regions) and not len(stage.results)
            if is_whole and _updates(stage, _MEMORY) and not _reads(stage, along_axis, ids[axis]):
                _run_on_first_thread(stage, ids[axis][0])


def _reads(stage: Any, values: set[Any], ids: list[Any]) -> bool:
    """Returns whether the op uses any of the `ids`, or of the `values` from outside it."""
    ops = within(stage)
    blocks = (block for op in ops for region in op.regions for block in region.blocks)
    own = {*(x for op in ops for x in op.results), *(x for y in blocks for x in y.arguments)}
    used = {operand for op in ops for operand in op.operands}
    is_outside = not values.isdisjoint(used - own)
    return is_outside or not used.isdisjoint(ids) or bool(_accesses(stage, ["Function"]))


def _run_on_first_thread(stage: Any, id: Any) -> None:
    """Guards the op with `id == 0`. The id is recomputed, as it may be defined after the op."""
    ir, extract = bindings(), maker(id)
    load = maker(extract.operands[0])
    with ir.InsertionPoint(stage), stage.location:
        pointer = maker(load.operands[0]).clone().result
        all_axes = build(LOAD, load.result.type, pointer)
        own = build(extract.name, id.type, all_axes, indices=extract.attributes["indices"])
        truth = ir.IntegerType.get_signless(1)
        stage.move_before(build_if(build("spirv.IEqual", truth, own, constant(id.type, 0))))


def add_barriers(kernel: SpirvKernel, gpu: Gpu) -> None:
    """Puts a barrier before each access to shared memory, in a kernel that needs and has none."""
    if kernel.workgroup_size == [1, 1, 1] or kernel.ops(_BARRIER) or not _shares_cells(kernel):
        return
    # All the threads may add to one cell of a result. They must then load before any stores.
    memory = _MEMORY if _updates(kernel.function, [_GLOBAL]) else (_SHARED,)
    # Every thread must reach a barrier, so a selection that only some of them run is split.
    ops = list(_ops_of_all_threads(kernel.function, _divergent_values(kernel)))
    parts = [part for op in ops if _accesses(op, memory) for part in _split(op, memory)]
    guarded = [part for part in parts if _accesses(part, memory)]
    if len(guarded) < 2:  # the first has nothing to wait for
        return
    ir = bindings()
    scope = ir.Attribute.parse("#spirv.scope<Workgroup>")
    order = ir.Attribute.parse(
        "#spirv.memory_semantics<AcquireRelease|UniformMemory|WorkgroupMemory>"
    )
    for op in guarded:
        with ir.InsertionPoint(op), op.location:
            build(_BARRIER, None, execution_scope=scope, memory_scope=scope, memory_semantics=order)


def _accesses(root: Any, memory: Collection[str]) -> list[Any]:
    return [op for op in within(root, LOAD, STORE) if storage_class(op) in memory]


def _updates(root: Any, memory: Collection[str]) -> bool:
    """Returns whether the op reads an array that it also writes."""
    arrays = collections.defaultdict(set)
    for op in _accesses(root, memory):
        arrays[op.name].add(variable_of(op.operands[0]))
    return bool(arrays[LOAD] & arrays[STORE])


def _thread_axes(kernel: SpirvKernel) -> list[Any]:
    """Returns the values that are one axis each of the thread's id."""
    return [use.owner.result for id in kernel.loads_of(_THREAD_IDS[0]) for use in id.uses]


def _shares_cells(kernel: SpirvKernel) -> bool:
    """Returns whether threads may touch each other's workgroup memory. They do not if each array
    has one pointer, indexed by all thread ids: a convolution's accumulator is so, and barriers
    would slow it tenfold."""
    pointers = {op.operands[0] for op in _accesses(kernel.function, [_SHARED])}
    axes = collections.Counter(_thread_axes(kernel))
    for pointer in pointers:
        chain = made_by(pointer, "spirv.AccessChain")
        if chain is None or collections.Counter(_terms(chain.operands[-1])) != axes:
            return True
    return len(set(map(variable_of, pointers))) < len(pointers)


def _terms(value: Any) -> list[Any]:
    """Returns the values that this one is a weighted sum of."""
    if constant_of(value) is not None:
        return []
    op = made_by(value, "spirv.IAdd", "spirv.IMul")
    if op is None or (op.name == "spirv.IMul" and {*map(constant_of, op.operands)} == {None}):
        return [value]
    return [term for operand in op.operands for term in _terms(operand)]


def _divergent_values(kernel: SpirvKernel, ids: Collection[Any] = ()) -> set[Any]:
    """Returns the values that may differ between any threads, or those that differ in the `ids`."""
    divergent = set(ids or (id for builtin in _THREAD_IDS for id in kernel.loads_of(builtin)))
    for op in kernel.ops():
        is_private = op.name == LOAD and storage_class(op) == "Function"
        if op.name == BRANCH:  # only a loop's counter is followed, and not all else that it carries
            passed = enumerate(zip(op.operands, op.successors[0].arguments, strict=True))
            divergent.update(argument for n, (x, argument) in passed if n or x in divergent)
        elif is_private or len(op.regions) or not divergent.isdisjoint(op.operands):
            divergent.update(op.results)
    return divergent


def _ops_of_all_threads(parent: Any, divergent: set[Any]) -> Iterator[Any]:
    """Yields the ops that all threads reach alike, without looking into those that they run
    differently."""
    for op in [x for block in parent.regions[0].blocks for x in ops_of(block)]:
        if op.name in (LOOP, SELECTION) and _condition(op) not in divergent:
            yield from _ops_of_all_threads(op, divergent)
        else:
            yield op


def _condition(op: Any) -> Any:
    header = op.regions[0].blocks[op.name == LOOP]
    return ops_of(header)[-1].operands[0]


def _split(op: Any, memory: Collection[str]) -> list[Any]:
    """Splits a selection after each access to shared memory, and returns its parts.

    IREE joins the ops that the same threads run into one selection.
    """
    if not _is_plain_if(op):
        return [op]
    block = op.regions[0].blocks[1]
    body = [part for inner in ops_of(block)[:-1] for part in _split(inner, memory)]
    repeatable = _repeatable_values(body)
    ir, parts, terminator, copies = bindings(), [op], None, {}

    def copied(value: Any, before: Any) -> Any:
        """Computes again, in the latest part, what an earlier part defines."""
        if value in repeatable and value not in copies:
            copy = maker(value).clone(ir.InsertionPoint(before)).operation
            for n, operand in enumerate(copy.operands):
                copy.operands[n] = copied(operand, copy)
            copies[value] = copy.result
        return copies.get(value, value)

    cuts = set(_cuts(body, repeatable, memory))
    for position, inner in enumerate(body):
        if position in cuts:
            with ir.InsertionPoint.after(parts[-1]), op.location:
                terminator, copies = build_if(_condition(op)), {}
            parts.append(terminator.parent)
        if terminator is not None:
            inner.move_before(terminator)
            for user in within(inner):
                for n, operand in enumerate(user.operands):
                    user.operands[n] = copied(operand, inner)
            copies.update((result, result) for result in inner.results)
    return parts


def _is_plain_if(op: Any) -> bool:
    """Returns whether the op is a selection with no result, no else and no return."""
    if op.name != SELECTION or len(op.results) or len(blocks := op.regions[0].blocks) != 3:
        return False
    header, body, _ = map(ops_of, blocks)
    return len(header) == 1 and header[0].successors[0] == blocks[1] and body[-1].name == BRANCH


def _repeatable_values(body: list[Any]) -> set[Any]:
    """Returns those results of these ops that can be computed again later, with the same value."""
    repeatable, others = set[Any](), set[Any]()
    for op in body:
        reads = op.name == LOAD and storage_class(op) not in ("Input", "PushConstant")
        has_state = reads or len(op.regions) or op.name.startswith(("spirv.Atomic", "spirv.Var"))
        is_pure = len(op.results) == 1 and not has_state and others.isdisjoint(op.operands)
        (repeatable if is_pure else others).update(op.results)
    return repeatable


def _cuts(body: list[Any], repeatable: set[Any], memory: Collection[str]) -> Iterator[int]:
    """Yields the positions at which a new part can begin: no loaded value may live across one."""
    last_uses = {x: n for n, op in enumerate(body) for user in within(op) for x in user.operands}
    last_access = max((n for n, op in enumerate(body) if _accesses(op, memory)), default=0)
    has_access, live_until = False, -1
    for position, op in enumerate(body[: last_access + 1]):
        if has_access and position > live_until:
            yield position
            has_access = False
        has_access = has_access or bool(_accesses(op, [_SHARED]))
        lives = (last_uses.get(x, -1) for x in op.results if x not in repeatable)
        live_until = max([live_until, *lives])
