"""Evaluates a kernel's expressions: names, operators, calls and comprehensions."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from explorer.graph import Frame
from explorer.graph.names import did_you_mean
from explorer.language.frontend import control_flow, functions, python
from explorer.language.frontend.builder import MAX_OPS, Refusal, builder
from explorer.language.frontend.control_flow import condition_of
from explorer.language.frontend.memory import Tensor
from explorer.language.frontend.state import UNASSIGNED, State, Undefined, Variable
from explorer.language.frontend.tiles import Tile


def _not(x: Any) -> Any:
    return ~holds if isinstance(holds := condition_of(x), Tile) else not holds


def _is_in(item: Any, container: Any) -> Any:
    if isinstance(container, dict | set | str) or not python.is_run_time((item, container)):
        return item in container
    return functools.reduce(operator.or_, (condition_of(item == x) for x in container), False)


def _require_small(op: ast.operator, a: Any, b: Any) -> None:
    """Refuses a constant that would fill the memory before anything could interrupt it."""
    items, count = (a, b) if type(b) is int else (b, a)
    if type(a) is type(b) is int and isinstance(op, ast.Pow | ast.LShift) and abs(a) > 0:
        size = b if isinstance(op, ast.LShift) else (abs(a).bit_length() - 1) * b
    else:
        size = len(items) * count if isinstance(items, Sequence) and type(count) is int else 0
    if size > MAX_OPS:
        raise Refusal("this constant is too large to compute while compiling")


OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.LShift: operator.lshift, ast.RShift: operator.rshift, ast.MatMult: operator.matmul},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert, ast.Not: _not},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.In: _is_in},
    **{ast.IsNot: operator.is_not, ast.NotIn: lambda *both: _not(_is_in(*both))},
}
_TILE_METHODS = {
    **{name: getattr(functions, name) for name in dir(functions) if hasattr(torch.Tensor, name)},
    **{"to": functions.cast, "abs": abs, "amax": functions.max, "amin": functions.min},
}
_MISSING = {
    **dict.fromkeys(("Try", "TryStar", "Raise"), "exceptions. Use assert"),
    **dict.fromkeys(("Global", "Nonlocal"), "global or nonlocal assignments. Return the value"),
    **dict.fromkeys(("Import", "ImportFrom"), "imports. Import above the kernel"),
    **dict.fromkeys(("Yield", "YieldFrom"), "generator functions. Return a list"),
    "ClassDef": "class definitions. Define a NamedTuple above the kernel",
}


@dataclass(frozen=True, eq=False)
class Namespace:
    variables: dict[str, Any]
    local_names: Sequence[str]
    parent: Namespace | None  # of the kernel's function that this one was defined in
    outside: types.FunctionType  # whose closure and globals hold the other names


@dataclass(frozen=True, eq=False)
class InlinedFunction:
    """A function whose body is compiled into the kernel at each call."""

    node: ast.FunctionDef | ast.Lambda
    signature: inspect.Signature
    scope: Namespace | None
    outside: types.FunctionType
    interpreter: Expressions

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.interpreter.invoke(self, args, kwargs)


class Expressions:
    scope: Namespace = None  # type: ignore[assignment]

    def __init__(self) -> None:
        self.state = State()
        self._handlers: dict[type, Callable[[Any], Any]] = {}
        self.frame_at = functools.cache(Frame.witnessed)
        self._signature_of = functools.cache(inspect.signature)
        # Each reads a global or a closure's variable, and is kept with what it gave.
        self.reads: list[tuple[Callable[[], Any], Any]] = []

    def invoke(self, function: InlinedFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def at(self, node: ast.stmt | ast.expr) -> None:
        """Makes the node's line the source of the next ops."""
        own = builder()
        if (frame := own.stack[-1]).line != node.lineno:
            own.stack = (*own.stack[:-1], self.frame_at(frame.file, node.lineno, frame.function))

    def _handler_of(self, node: ast.AST) -> Callable[[Any], Any]:
        kind = type(node).__name__
        if not hasattr(self, f"on_{kind}"):
            raise Refusal(f"kernels have no {_MISSING.get(kind, f'`{kind.lower()}`')}")
        return self._handlers.setdefault(type(node), getattr(self, f"on_{kind}"))

    def evaluate(self, node: ast.expr | ast.stmt) -> Any:
        return (self._handlers.get(type(node)) or self._handler_of(node))(node)

    def sequence(self, items: Iterable[Any]) -> list[Any]:
        """Returns the items of a loop that is unrolled."""
        found = list(itertools.islice(items, MAX_OPS + 1))
        if len(found) > MAX_OPS:
            raise Refusal(f"this unrolls over {MAX_OPS:,} items. Write a loop over a range")
        return found

    # Names

    def on_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def on_Name(self, node: ast.Name) -> Any:
        name, scope = node.id, self.scope
        while name not in scope.variables and name not in scope.local_names:
            if not scope.parent:
                return self._from_outside(scope.outside, name)
            scope = scope.parent
        if isinstance(value := scope.variables.get(name, UNASSIGNED), Undefined):
            raise Refusal(f"{name} {value.reason}")
        return value

    def _from_outside(self, function: types.FunctionType, name: str) -> Any:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if name in cells:
            return self._read(functools.partial(getattr, cells[name], "cell_contents"))
        known = function.__globals__
        if name not in known and not hasattr(builtins, name):
            near = did_you_mean(name, [*self.scope.variables, *known]).rstrip("?")
            raise Refusal(f"{name} is not defined{f'.{near}?' if near else ''}")
        return self._read(functools.partial(known.get, name, getattr(builtins, name, None)))

    def _read(self, get: Callable[[], Any]) -> Any:
        self.reads.append((get, value := get()))
        if isinstance(value, torch.Tensor):
            raise Refusal("a kernel cannot use a tensor from outside. Pass it as an argument")
        return value

    def on_Attribute(self, node: ast.Attribute) -> Any:
        owner, name = self.evaluate(node.value), node.attr
        if isinstance(owner, types.ModuleType):
            return self._read(functools.partial(getattr, owner, name))
        if isinstance(owner, Tile | Tensor) and not hasattr(owner, name):
            if isinstance(owner, Tile) and name in _TILE_METHODS:
                return functools.partial(_TILE_METHODS[name], owner)
            hint = getattr(owner, "hint_as_operand", "")
            raise Refusal(f"a kernel's {type(owner).__name__.lower()} has no {name}{hint}")
        getter = getattr(getattr(type(owner), name, None), "fget", None)
        return (
            self.call(getter, [owner], {})
            if python.is_interpreted(getter)
            else getattr(owner, name)
        )

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            if isinstance(value, Tensor) and value.buffer.name == value.buffer.space:
                value.buffer.name = target.id  # shared or local memory is named after its variable
            old = self.scope.variables.get(target.id)
            if isinstance(old, Tensor) and old.buffer.space == "result" and isinstance(value, Tile):
                raise Refusal(
                    f"assigning to the name {target.id} stores nothing. Write "
                    f"{target.id}[i] = ..., or kl.store({target.id}, at, tile)"
                )
            self.state.write(Variable(self.scope.variables, target.id), value)
        elif isinstance(target, ast.Subscript):
            self.set_item(self.evaluate(target.value), self.evaluate(target.slice), value)
        elif isinstance(target, ast.Tuple | ast.List):
            self._unpack(target.elts, self.sequence(value))
        else:
            raise Refusal("a kernel cannot assign to an attribute. Use a variable")

    def _unpack(self, targets: Sequence[ast.expr], items: list[Any]) -> None:
        for n, target in enumerate(targets):
            if isinstance(target, ast.Starred) and len(items) >= len(targets) - 1:
                rest = slice(n, len(items) - len(targets) + n + 1)
                items[rest] = [self.state.own(items[rest])]
        if len(items) != len(targets):
            raise Refusal(f"{len(items)} values cannot be unpacked into {len(targets)} names")
        for target, item in zip(targets, items, strict=True):
            self.assign(target.value if isinstance(target, ast.Starred) else target, item)

    # Containers

    def item(self, container: Any, key: Any) -> Any:
        if isinstance(value := container[key], Undefined):
            raise Refusal(f"this item {value.reason}")
        return self.state.own(value) if isinstance(key, slice) else value

    def set_item(self, container: Any, key: Any, value: Any) -> None:
        if isinstance(container, list) and isinstance(key, slice):
            self.state.require_resizable(container)
        elif isinstance(container, list | dict):
            key = range(len(container))[key] if isinstance(container, list) else key
            return self.state.write(Variable(container, key), value)
        elif not isinstance(container, Tensor | Tile):
            raise Refusal(f"a kernel cannot change a {type(container).__name__}")
        container[key] = value

    def on_Subscript(self, node: ast.Subscript) -> Any:
        return self.item(self.evaluate(node.value), self.evaluate(node.slice))

    def on_Slice(self, node: ast.Slice) -> slice:
        return slice(*(x and self.evaluate(x) for x in (node.lower, node.upper, node.step)))

    def _items(self, nodes: Sequence[ast.expr]) -> Iterator[Any]:
        for node in nodes:
            is_starred = isinstance(node, ast.Starred)
            value = self.evaluate(node.value if isinstance(node, ast.Starred) else node)
            yield from self.sequence(value) if is_starred else [value]

    def on_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self._items(node.elts))

    def on_List(self, node: ast.List) -> Any:
        return self.state.own(list(self._items(node.elts)))

    def on_Dict(self, node: ast.Dict) -> Any:
        entries: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            entries |= {self.evaluate(key): self.evaluate(value)} if key else self.evaluate(value)
        return self.state.own(entries)

    def on_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        outer, items = self.scope, []

        def collect(loops: Sequence[ast.comprehension]) -> None:
            if not loops:
                return items.append(self.evaluate(node.elt))
            for item in self.sequence(self.evaluate(loops[0].iter)):
                self.assign(loops[0].target, item)
                if all(self.evaluate(test) for test in loops[0].ifs):
                    collect(loops[1:])

        self.scope = replace(outer, variables=self.state.own({}), local_names=(), parent=outer)
        try:
            collect(node.generators)
        finally:
            self.scope = outer
        return self.state.own(items)

    on_GeneratorExp = on_ListComp

    def on_JoinedStr(self, node: ast.JoinedStr) -> str:
        return "".join(self.evaluate(part) for part in node.values)

    def on_FormattedValue(self, node: ast.FormattedValue) -> str:
        return format(
            self.evaluate(node.value), self.evaluate(node.format_spec or ast.Constant(""))
        )

    # Operators

    def on_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return OPERATORS[type(node.op)](self.evaluate(node.operand))

    def on_BinOp(self, node: ast.BinOp) -> Any:
        left, right = self.evaluate(node.left), self.evaluate(node.right)
        if isinstance(node.op, ast.Mult | ast.Pow | ast.LShift):
            _require_small(node.op, left, right)
        return self.state.own(OPERATORS[type(node.op)](left, right))

    def on_BoolOp(self, node: ast.BoolOp) -> Any:
        thunks = [functools.partial(self.evaluate, x) for x in node.values]
        return self._short_circuit(thunks, isinstance(node.op, ast.And))

    def on_Compare(self, node: ast.Compare) -> Any:
        values = [self.evaluate(node.left)]
        if len(node.ops) == 1:
            return OPERATORS[type(node.ops[0])](values[0], self.evaluate(node.comparators[0]))

        def compare(n: int) -> Any:
            values.append(self.evaluate(node.comparators[n]))
            return OPERATORS[type(node.ops[n])](*values[-2:])

        return self._short_circuit(
            [functools.partial(compare, n) for n in range(len(node.ops))], True
        )

    def _short_circuit(self, thunks: Sequence[Callable[[], Any]], is_and: bool) -> Any:
        first = thunks[0]()
        if len(thunks) == 1:
            return first
        arms = (lambda: self._short_circuit(thunks[1:], is_and)), lambda: first
        return control_flow.branch(self.state, first, *(arms if is_and else arms[::-1]))

    def on_IfExp(self, node: ast.IfExp) -> Any:
        arms = (functools.partial(self.evaluate, x) for x in (node.body, node.orelse))
        return control_flow.branch(self.state, self.evaluate(node.test), *arms)

    def on_NamedExpr(self, node: ast.NamedExpr) -> Any:
        if "$skip" not in self.scope.variables:
            raise Refusal("kernels have no := inside a comprehension")
        self.assign(node.target, value := self.evaluate(node.value))
        return value

    # Functions

    def on_Lambda(self, node: ast.Lambda | ast.FunctionDef) -> InlinedFunction:
        given, kinds = node.args, inspect.Parameter
        positional = [*given.posonlyargs, *given.args]
        defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
        parts = [
            *zip(positional, itertools.repeat(kinds.POSITIONAL_OR_KEYWORD), defaults, strict=False),
            (given.vararg, kinds.VAR_POSITIONAL, None),
            *zip(given.kwonlyargs, itertools.repeat(kinds.KEYWORD_ONLY), given.kw_defaults),
            (given.kwarg, kinds.VAR_KEYWORD, None),
        ]
        signature = inspect.Signature(
            [
                kinds(x.arg, kind, default=self.evaluate(default) if default else kinds.empty)
                for x, kind, default in parts
                if x
            ]
        )
        return InlinedFunction(node, signature, self.scope, self.scope.outside, self)

    def on_Call(self, node: ast.Call) -> Any:
        function, args = self.evaluate(node.func), list(self._items(node.args))
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            kwargs |= {keyword.arg: value} if keyword.arg else value
        self.at(node)
        return self.call(function, args, kwargs)

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(function, functools.partial):
            return self.call(function.func, [*function.args, *args], function.keywords | kwargs)
        if isinstance(function, types.MethodType) and python.is_interpreted(function.__func__):
            return self.call(function.__func__, [function.__self__, *args], kwargs)
        if python.is_interpreted(method := getattr(type(function), "__call__", None)):  # noqa: B004
            return self.call(method, [function, *args], kwargs)
        if isinstance(function := self._inlined(function), InlinedFunction):
            return function(*args, **kwargs)
        if (container := python.changed_container(function)) is not None:
            self.state.require_resizable(container)
        target = python.native(function, tuple(args))
        result = target(
            *map(self._inlined, args), **{k: self._inlined(v) for k, v in kwargs.items()}
        )
        if isinstance(result, Iterator):  # an iterator would be used up by compiling a loop once
            return self.state.own(self.sequence(result))
        is_new = (
            function in (list, dict, set, sorted) or getattr(function, "__name__", "") == "copy"
        )
        return self.state.own(result) if is_new else result

    def _inlined(self, function: Any) -> Any:
        if not python.is_interpreted(function):
            return function
        node = python.definition_of(function.__code__)
        signature = self._signature_of(function, follow_wrapped=False)
        return InlinedFunction(node, signature, None, function, self)
