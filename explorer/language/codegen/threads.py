"""Rewrites of kernel IR that concern threads: barriers, loops over threads, and large grids."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from explorer.language import ir
from explorer.language.ir import (
    INT,
    Access,
    KernelBlock,
    KernelBuffer,
    KernelIr,
    KernelOp,
    KernelValue,
    constant,
)


def divergent_barrier(kernel: KernelIr) -> KernelOp | None:
    """Returns a barrier that some threads of a workgroup may reach and others not."""
    varying: set[KernelValue] = set()

    def visit(block: KernelBlock, is_divergent: bool) -> Iterator[KernelOp]:
        for op in block.ops:
            if op.name == "barrier" and is_divergent:
                yield op
            if not op.blocks:
                buffers = (op.attributes.get(key) for key in ("buffer", "otherwise"))
                is_private = op.name == "thread_id" or any(
                    x and x.space == "local" for x in buffers
                )
                if is_private or not varying.isdisjoint(op.operands):
                    varying.update(op.results)
                continue
            controls, initial = _controls(op), op.operands[len(op.operands) - len(op.results) :]
            is_split = not varying.isdisjoint(controls)
            for inner in op.blocks:
                carried = inner.arguments[len(inner.arguments) - len(op.results) :]
                if is_split:
                    varying.update([*inner.arguments, *op.results])
                for n, result in enumerate(op.results):
                    if inner.yields[n] in varying or (carried and initial[n] in varying):
                        varying.update([result, *carried[n : n + 1]])
                yield from visit(inner, is_divergent or is_split)

    known = -1
    while known < len(varying):
        known = len(varying)
        if found := next(visit(kernel.body, False), None):
            return found
    return None


def _controls(op: KernelOp) -> list[KernelValue]:
    """Returns the values that decide which of an op's blocks run, and how often."""
    own = list(op.operands[: {"if": 1, "for": 2, "while": 0}[op.name]])
    until = op.attributes.get("until")
    return own if until is None else [*own, op.blocks[0].yields[until]]


def with_thread_loops(kernel: KernelIr) -> KernelIr:
    """Returns the kernel with one thread for each workgroup, which does every thread's work."""
    if kernel.workgroup == (1, 1, 1):
        return kernel
    fission = _Fission(kernel)
    body = KernelBlock(ops=fission.split(kernel.body.ops))
    buffers = (*(x for x in kernel.buffers if x not in fission.locals), *fission.buffers)
    return replace(kernel, buffers=buffers, workgroup=(1, 1, 1), body=body)


class _Fission:
    """Puts a loop over the threads around each run of ops between two barriers.

    A value that outlives its run is computed again if it depends on no memory, and otherwise is
    kept in an array with an element for each thread. Control flow with a barrier inside is the same
    for all threads, so it stays outside the loops and follows the first thread.
    """

    def __init__(self, kernel: KernelIr) -> None:
        self.workgroup, self.threads = kernel.workgroup, math.prod(kernel.workgroup)
        self.buffers: list[KernelBuffer] = []
        has_barrier = any(op.name == "barrier" for op in kernel.body.walk())
        own = kernel.buffers_in("local") if has_barrier else []
        self.locals = {x: self._array(x.name, x.dtype, x.static_length or 0) for x in own}
        self.producers: dict[KernelValue, KernelOp] = {}  # of the values that can be computed again
        self.arrays: dict[KernelValue, KernelBuffer] = {}
        self.runs: dict[KernelValue, _Run] = {}  # that define the other values

    def _array(self, name: str, dtype: object, length: int) -> KernelBuffer:
        size = constant(length * self.threads, INT)
        self.buffers.append(KernelBuffer(name, "local", dtype, (size,)))  # type: ignore[arg-type]
        return self.buffers[-1]

    def array_of(self, value: KernelValue) -> KernelBuffer:
        if value not in self.arrays:
            self.arrays[value] = self._array("saved", value.dtype, value.size)
            if run := self.runs.get(value):
                run.save(value, value)
        return self.arrays[value]

    def split(
        self, ops: Sequence[KernelOp], moves: Sequence[tuple[KernelValue, KernelValue]] = ()
    ) -> list[KernelOp]:
        """`moves` are pairs of a value and the one whose array takes it, after the ops."""
        done: list[KernelOp] = []
        for has_barrier, group in itertools.groupby(ops, lambda op: op.contains("barrier")):
            if has_barrier:
                done += (x for op in group if op.blocks for x in self._uniform(op))
            else:
                done.append(_Run(self, list(group)).loop)
        if moves:
            done.append((run := _Run(self, [])).loop)
            for value, target in [(run.get(value), target) for value, target in moves]:
                run.save(value, target)
        return done

    def _uniform(self, op: KernelOp) -> list[KernelOp]:
        def first_threads(
            values: Sequence[KernelValue],
        ) -> tuple[list[KernelOp], list[KernelValue]]:
            run = _Run(self, [], constant(0, INT))
            return run.ops, [run.get(value) for value in values]

        count = len(op.operands) - len(op.results) * (op.name != "if")
        before, operands = first_threads(op.operands[:count])
        for result in op.results:
            self.array_of(result)
        if op.name == "if":
            moves = (list(zip(x.yields, op.results, strict=True)) for x in op.blocks)
            blocks = [
                KernelBlock(ops=self.split(x.ops, y)) for x, y in zip(op.blocks, moves, strict=True)
            ]
            return [*before, replace(op, operands=operands, results=(), blocks=blocks)]
        (body,), until = op.blocks, op.attributes.get("until")
        counter = body.arguments[: op.name == "for"]
        for argument, result in zip(body.arguments[len(counter) :], op.results, strict=True):
            self.arrays[argument] = self.arrays[result]
        before += self.split([], list(zip(op.operands[count:], op.results, strict=True)))
        block = KernelBlock(
            counter, self.split(body.ops, list(zip(body.yields, op.results, strict=True)))
        )
        attributes, results = dict(op.attributes), []
        if until is not None:
            last, block.yields = first_threads([op.results[until]])
            block.ops += last
            block.arguments = [*counter, KernelValue(ir.BOOL)]
            operands.append(constant(False, ir.BOOL))
            attributes["until"], results = 0, [KernelValue(ir.BOOL)]
        return [*before, KernelOp(op.name, operands, results, attributes, [block], op.stack)]


class _Run:
    """One loop over the threads. Given a `thread`, it only collects ops that read its values."""

    def __init__(
        self, fission: _Fission, ops: Sequence[KernelOp], thread: KernelValue | None = None
    ) -> None:
        self.fission, self.ops, self.copies = (
            fission,
            list[KernelOp](),
            dict[KernelValue, KernelValue](),
        )
        self.stack = ops[0].stack if ops else ()
        self.thread = thread or KernelValue(INT, bounds=(0, fission.threads - 1))
        bounds = constant(0, INT), constant(fission.threads, INT)
        self.loop = KernelOp(
            "for", bounds, (), {"step": 1}, [KernelBlock([self.thread], self.ops)], self.stack
        )
        for op in ops:
            is_pure = not op.blocks and op.name != "load"
            is_cheap = is_pure and all(map(self._can_repeat, op.operands))
            self.ops.append(self._copied(op))
            for result in op.results:
                if is_cheap:
                    fission.producers[result] = op
                else:
                    fission.runs[result] = self

    def _can_repeat(self, value: KernelValue) -> bool:
        return value not in self.fission.runs and value not in self.fission.arrays

    def get(self, value: KernelValue) -> KernelValue:
        if value not in self.copies:
            if op := self.fission.producers.get(value):
                self.ops.append(self._copied(op))
            elif not self._can_repeat(value):
                self.copies[value] = replace(value)
                self._access("load", value, constant(0, value.dtype), [self.copies[value]])
        return self.copies.get(value, value)

    def save(self, value: KernelValue, target: KernelValue) -> None:
        self._access("store", target, self.copies.get(value, value), [])

    def _access(
        self, name: str, saved: KernelValue, value: KernelValue, results: Sequence[KernelValue]
    ) -> None:
        shape = saved.shape
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        groups = ([constant(n, INT) for n in x] for x in (strides, [0] * len(shape), shape))
        address = self._int("mul", self.thread, saved.size, self.ops)
        operands = Access(value, address, *groups).operands
        attributes = {"buffer": self.fission.array_of(saved)}
        self.ops.append(KernelOp(name, operands, results, attributes, (), self.stack))

    def _int(
        self, name: str, a: KernelValue, b: KernelValue | int, ops: list[KernelOp]
    ) -> KernelValue:
        operands = a, b if isinstance(b, KernelValue) else constant(b, INT)
        ops.append(
            KernelOp(name, operands, [KernelValue(INT, bounds=(0, 2**31 - 1))], stack=self.stack)
        )
        return ops[-1].results[0]

    def _copied(self, op: KernelOp, ops: list[KernelOp] | None = None) -> KernelOp:
        """Returns the op for this run's thread. What that needs first is added to `ops`."""
        ops, fission = self.ops if ops is None else ops, self.fission
        operands, attributes, name = (
            [self.get(x) for x in op.operands],
            dict(op.attributes),
            op.name,
        )
        if name == "thread_id":
            axis = attributes.pop("axis")
            row = self._int("div", self.thread, math.prod(fission.workgroup[:axis]), ops)
            name, operands = "rem", [row, constant(fission.workgroup[axis], INT)]
        is_choice = "otherwise" in attributes
        address = -2 if is_choice else int(name != "prefetch")
        for key, position in (("buffer", address), ("otherwise", -1)):
            if (buffer := attributes.get(key)) in fission.locals:
                start = self._int("mul", self.thread, buffer.static_length, ops)
                operands[position] = self._int("add", start, operands[position], ops)
                ops[-1].results[0].bounds = ir.ANY_INT
                attributes[key] = fission.locals[buffer]
        blocks = []
        for block in op.blocks:
            blocks.append(new := KernelBlock([self._renamed(x) for x in block.arguments]))
            for inner in block.ops:
                new.ops.append(self._copied(inner, new.ops))
            new.yields = [self.get(x) for x in block.yields]
        return KernelOp(
            name, operands, [self._renamed(x) for x in op.results], attributes, blocks, op.stack
        )

    def _renamed(self, value: KernelValue) -> KernelValue:
        self.copies[value] = replace(value)
        return self.copies[value]


def within_grid_limits(kernel: KernelIr, limits: Sequence[int]) -> KernelIr:
    """Launches no more workgroups than the limits, and has each loop over its share of the grid."""
    launch, body = replace(kernel.launch, ops=list(kernel.launch.ops)), kernel.body
    launch.yields = list(launch.yields)
    for axis, (count, limit) in enumerate(zip(kernel.launch.yields, limits, strict=True)):
        if count.bounds[1] <= limit:
            continue
        launch.yields[axis], first = (
            KernelValue(INT, bounds=(0, limit)),
            KernelValue(INT, bounds=(0, limit)),
        )
        launch.ops.append(KernelOp("min", [count, constant(limit, INT)], [launch.yields[axis]]))
        own = KernelValue(INT, bounds=(0, count.bounds[1] - 1))
        inner = _with_workgroup_id(body, axis, own)
        if kernel.buffers_in("shared") and kernel.workgroup != (1, 1, 1):
            inner.ops.append(KernelOp("barrier"))  # the next workgroup reuses the shared memory
        loop = KernelOp(
            "for", [first, count], (), {"step": limit}, [replace(inner, arguments=[own])]
        )
        body = KernelBlock(ops=[KernelOp("workgroup_id", (), [first], {"axis": axis}), loop])
    return replace(kernel, launch=launch, body=body)


def _with_workgroup_id(block: KernelBlock, axis: int, id: KernelValue) -> KernelBlock:
    def changed(op: KernelOp) -> KernelOp:
        if op.name == "workgroup_id" and op.attributes["axis"] == axis:
            return replace(op, name="cast", operands=[id], attributes={})
        return replace(op, blocks=[_with_workgroup_id(x, axis, id) for x in op.blocks])

    return replace(block, ops=list(map(changed, block.ops)))
