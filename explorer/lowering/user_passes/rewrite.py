"""`Rewrite`: a pattern and its replacement, both written as PyTorch functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from explorer.errors import PassError
from explorer.graph import TensorType, Value
from explorer.lowering.user_passes.trials import Wildcard

_KINDS = {"Tensor": Value, "float": float, "int": int}


class Rewrite:
    """A pass that puts `replacement` wherever the graph computes what `pattern` does.

    Each parameter of the pattern stands for any tensor or number, unless it is annotated as
    `torch.Tensor`, `float` or `int`. `replacement` and `condition` are called with what the
    parameters matched. `example` is needed only if no arguments that the pattern runs on are found.
    """

    def __init__(
        self,
        name: str,
        pattern: Callable[..., Any],
        replacement: Callable[..., Any],
        condition: Callable[..., Any] | None = None,
        *,
        example: Sequence[Any] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise PassError(
                'A rewrite starts with its name: Rewrite("my-pass", pattern, replacement). It was '
                f"given {name!r}."
            )
        self.name, self.pattern = name.strip(), pattern
        self.replacement, self.condition = replacement, condition
        for role in ("pattern", "replacement", *["condition"] * (condition is not None)):
            if not callable(given := getattr(self, role)):
                raise PassError(
                    f"The {role} of the rewrite {name!r} is a {type(given).__name__}. Give a "
                    "function, such as lambda x: x.exp()."
                )
        self.parameters = [Wildcard(x.name, _kind(x)) for x in _required(pattern) or ()]
        if not self.parameters:
            raise PassError(
                f"The pattern of the rewrite {name!r} needs a named parameter for each of its "
                "inputs, as in lambda x, y: x * y."
            )
        self.example = None if example is None else self._kinds_of(example)
        for role in ("replacement", *["condition"] * (condition is not None)):
            self.positions_for(role)

    def positions_for(self, role: str) -> list[int]:
        """Returns which of the pattern's parameters the replacement or the condition takes: those
        that it names, or else all of them in order."""
        function, names = getattr(self, role), [x.name for x in self.parameters]
        if not inspect.isfunction(function):
            return list(range(len(names)))
        own = [x.name for x in _required(function) or ()]
        takes_all = _accepts(function, len(names))
        if set(own) <= set(names) and (len(own) == len(names) or not takes_all):
            return list(map(names.index, own))
        if not takes_all:
            raise PassError(
                f"The {role} of the rewrite {self.name!r} takes ({', '.join(own)}), and its "
                f"pattern takes ({', '.join(names)}). Give them the same parameters."
            )
        return list(range(len(names)))

    def _kinds_of(self, example: Any) -> tuple[Any, ...]:
        given = example if isinstance(example, tuple | list) else (example,)
        is_valid = all(isinstance(x, torch.Tensor) or type(x) in (int, float) for x in given)
        if not is_valid or len(given) != len(self.parameters):
            raise PassError(
                f"example= of the rewrite {self.name!r} needs a tensor or a number for each of "
                f"{', '.join(x.name for x in self.parameters)}."
            )
        return tuple(TensorType.of(x) if torch.is_tensor(x) else type(x) for x in given)

    def __repr__(self) -> str:
        return f"<Rewrite {self.name}>"


def _required(function: Any) -> list[inspect.Parameter] | None:
    """Returns the positional parameters that have no default, or None if they are unknown."""
    function = function.forward if isinstance(function, torch.nn.Module) else function
    if inspect.isbuiltin(function) or inspect.ismethoddescriptor(function):
        function = torch.overrides.get_testing_overrides().get(function, function)
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return None
    return [x for x in found if x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD]


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def _kind(parameter: inspect.Parameter) -> type | None:
    annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
    return _KINDS.get(str(annotation).rpartition(".")[2])
