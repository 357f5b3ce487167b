"""Runs a kernel's syntax tree. What is known at compile time is computed, and the rest emitted.

`break`, `continue` and `return` set hidden variables, and later statements run only if those are
false. So they need no special treatment under a run-time condition.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from explorer.errors import InvalidValueError
from explorer.language.frontend import control_flow, python, tiles
from explorer.language.frontend.builder import Refusal, builder
from explorer.language.frontend.control_flow import Range, Unroll, condition_of
from explorer.language.frontend.expressions import (
    OPERATORS,
    Expressions,
    InlinedFunction,
    Namespace,
)
from explorer.language.frontend.memory import Tensor
from explorer.language.frontend.state import UNASSIGNED, Undefined, Variable

MAX_UNROLLED = 1024  # iterations of a range or a while loop
MAX_CALL_DEPTH = 24

# The hidden variables: any exit is under way; the loop must end; the function has returned.
SKIP, STOP, RETURNED, RESULT = "$skip", "$stop", "$returned", "$result"


class Interpreter(Expressions):
    def invoke(self, function: InlinedFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if len(builder().stack) > MAX_CALL_DEPTH:
            raise Refusal("helper functions are inlined, so recursion must end at compile time")
        bound = function.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        hidden = {SKIP: False, STOP: False, RETURNED: False}
        node, variables = function.node, self.state.own({**bound.arguments, **hidden})
        scope = Namespace(variables, _assigned_names(node), function.scope, function.outside)
        with self._in_function(scope, getattr(node, "name", "<lambda>"), node.lineno):
            if isinstance(node, ast.Lambda):
                return self.evaluate(node.body)
            self.run(node.body)
            result = variables.get(RESULT, UNASSIGNED)
            if result is not UNASSIGNED and result is not None and not _ends_in_return(node.body):
                result = result if variables[RETURNED] is True else _MAY_BE_NONE
            if isinstance(result, Undefined) and result is not UNASSIGNED:
                raise Refusal(f"the result of {node.name} {result.reason}")
            return None if result is UNASSIGNED else result

    @contextlib.contextmanager
    def _in_function(self, scope: Namespace, name: str, line: int) -> Iterator[None]:
        outer, stack = self.scope, builder().stack
        file = scope.outside.__code__.co_filename
        self.scope, builder().stack = scope, (*stack, self.frame_at(file, line, name))
        try:
            yield
        except Exception as error:
            if not hasattr(error, "kernel_stack"):
                error.kernel_stack = builder().stack  # type: ignore[attr-defined]
            raise
        finally:
            self.scope, builder().stack = outer, stack

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for position, statement in enumerate(statements):
            if self.scope.variables[SKIP] is not False:
                self._branch(self.scope.variables[SKIP], [], statements[position:])
                return
            self.at(statement)
            self.evaluate(statement)

    def _set(self, name: str, value: Any) -> None:
        if self.scope.variables.get(name, UNASSIGNED) is not value:
            self.state.write(Variable(self.scope.variables, name), value)

    def _branch(self, condition: Any, then: Sequence[ast.stmt], rest: Sequence[ast.stmt]) -> None:
        variables = self.scope.variables
        is_skip = condition is variables[SKIP]

        def arm(statements: Sequence[ast.stmt], is_then: bool) -> None:
            if is_skip:
                self._set(SKIP, is_then)
                if not is_then:  # no exit is under way on this path
                    self._set(STOP, False)
                    self._set(RETURNED, False)
            self.run(statements)

        def is_dead(slot: Variable) -> bool:
            return slot.container is variables and (slot.key == RESULT or variables[SKIP] is True)

        arms = functools.partial(arm, then, True), functools.partial(arm, rest, False)
        control_flow.branch(self.state, condition, *arms, is_dead=is_dead)

    # Statements

    def on_Pass(self, node: ast.Pass) -> None:
        pass

    def on_Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def on_Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def on_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.evaluate(node.value))

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        target = node.target
        if isinstance(target, ast.Subscript):
            container, key = self.evaluate(target.value), self.evaluate(target.slice)
            old, write = self.item(container, key), functools.partial(self.set_item, container, key)
        else:
            old, write = self.evaluate(target), functools.partial(self.assign, target)
        function, other = OPERATORS[type(node.op)], self.evaluate(node.value)
        if isinstance(old, list | dict | set):
            self.state.require_resizable(old)
            function = getattr(operator, f"i{function.__name__.rstrip('_')}")
        write(function(old, other))

    def on_FunctionDef(self, node: ast.FunctionDef) -> None:
        if node.decorator_list:
            raise Refusal("a function inside a kernel cannot have a decorator")
        self._set(node.name, self.on_Lambda(node))

    def on_Assert(self, node: ast.Assert) -> None:
        holds = condition_of(self.evaluate(node.test))
        if holds is not True:
            why = str(self.evaluate(node.msg)) if node.msg else ast.unparse(node.test)
            if holds is False and not self.state.is_in_region:
                raise Refusal(f"the assertion failed: {why}")
            escaped = why.replace("{", "{{").replace("}", "}}")
            tiles.check(holds, InvalidValueError, f"the assertion failed: {escaped}")

    def on_If(self, node: ast.If) -> None:
        self._branch(condition_of(self.evaluate(node.test)), node.body, node.orelse)

    def on_Continue(self, node: ast.Continue) -> None:
        self._set(SKIP, True)

    def on_Break(self, node: ast.Break) -> None:
        self._set(SKIP, True)
        self._set(STOP, True)

    def on_Return(self, node: ast.Return) -> None:
        self._set(RESULT, self.evaluate(node.value) if node.value else None)
        for flag in (SKIP, STOP, RETURNED):
            self._set(flag, True)

    # Loops

    def on_For(self, node: ast.For) -> None:
        items = self.evaluate(node.iter)

        def iteration(item: Any) -> None:
            self.assign(node.target, item)
            self._iteration(node.body)

        if isinstance(items, Tensor):
            tensor, span = items, Range(0, items.shape[0])
            self._loop_over(node, span, lambda index: iteration(tensor[index]))
        elif isinstance(items, range | Range):
            self._loop_over(node, Range(items.start, items.stop, items.step), iteration)
        else:
            self._unrolled(self.sequence(items), iteration)
        self._after_loop(node)

    def _loop_over(self, node: ast.For, span: Range, iteration: Callable[[Any], None]) -> None:
        is_static = not python.is_run_time((span.start, span.stop, span.step))
        if is_static and span.length < 2:
            return self._unrolled(span, iteration)
        can_unroll = is_static and span.length <= MAX_UNROLLED
        try:
            control_flow.for_loop(self.state, span, iteration, *self._carried(node), can_unroll)
        except Unroll:
            self._unrolled(span, iteration)

    def on_While(self, node: ast.While) -> None:
        has_else = bool(node.orelse)

        def end() -> None:
            self._set(STOP, True)
            if has_else:
                self._set("$ended", True)

        def iteration(*_: Any) -> None:
            self.at(node)
            test, body = self.evaluate(node.test), lambda: self._iteration(node.body)
            control_flow.branch(self.state, test, body, end, is_dead=self._is_result)

        self._set("$ended", False)
        try:
            control_flow.while_loop(self.state, iteration, *self._carried(node), True)
        except Unroll as unroll:
            self._unrolled(range(MAX_UNROLLED), iteration, unless_run_time=unroll.args[0])
        self._after_loop(node)

    def _carried(
        self, node: ast.For | ast.While
    ) -> tuple[list[Variable], Variable, Callable[..., bool]]:
        """Returns the variables that the loop assigns, the flag that ends it, and `is_dead`."""
        variables = self.scope.variables
        slots = [Variable(variables, name) for name in _assigned_names(node)]
        return slots, Variable(variables, STOP), self._is_result

    def _is_result(self, slot: Variable) -> bool:
        return slot == Variable(self.scope.variables, RESULT)

    def _iteration(self, body: Sequence[ast.stmt]) -> None:
        for flag in (STOP, RETURNED):
            self._set(flag, False)
        self.run(body)
        self._set(SKIP, False)

    def _unrolled(
        self, items: Any, iteration: Callable[[Any], None], unless_run_time: Any = None
    ) -> None:
        """`unless_run_time` is raised if the loop's end is not known at compile time."""
        variables = self.scope.variables
        for item in items:
            if variables[STOP] is True or (unless_run_time and variables[STOP] is not False):
                break
            arms = (lambda: None), functools.partial(iteration, item)
            control_flow.branch(self.state, variables[STOP], *arms, is_dead=self._is_result)
        if unless_run_time and variables[STOP] is not True:
            raise unless_run_time

    def _after_loop(self, node: ast.For | ast.While) -> None:
        variables = self.scope.variables
        is_whole = variables["$ended"] if isinstance(node, ast.While) else None
        was_broken = variables[STOP]
        self._set(SKIP, variables[RETURNED])
        self._set(STOP, variables[RETURNED])
        if isinstance(node, ast.While):
            self._set("$ended", False)
            self._branch(condition_of(is_whole), node.orelse, []) if node.orelse else None
        elif node.orelse:
            self._branch(tiles.select(was_broken, False, True), node.orelse, [])


_MAY_BE_NONE = Undefined("may be None, because a path through it has no return")


def _ends_in_return(statements: Sequence[ast.stmt]) -> bool:
    """Returns whether no path can run off the end of these statements."""
    last = statements[-1] if statements else None
    if isinstance(last, ast.If):
        return _ends_in_return(last.body) and _ends_in_return(last.orelse)
    if isinstance(last, ast.While) and getattr(last.test, "value", None) is True:
        return not any(isinstance(x, ast.Break) for x in ast.walk(last))
    return isinstance(last, ast.Return)


@functools.lru_cache(maxsize=1024)
def _assigned_names(node: ast.AST) -> tuple[str, ...]:
    """Returns the variables that the statements of a function or a loop assign."""
    inner_scopes = ast.Lambda | ast.ListComp | ast.GeneratorExp | ast.DictComp
    names: list[str] = []
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            names.append(child.id)
        elif isinstance(child, ast.FunctionDef):
            names.append(child.name)
        elif not isinstance(child, inner_scopes):
            names += _assigned_names(child)
    return tuple(dict.fromkeys(names))
