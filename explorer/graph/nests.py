"""An op's arguments: values and constants, in nested tuples and lists."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


def leaves(nest: Any) -> Iterator[Any]:
    if type(nest) in (tuple, list):
        for item in nest:
            if type(item) in (tuple, list):
                yield from leaves(item)
            else:
                yield item
    else:
        yield nest


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Maps `function` over the leaves of `nest`. Lists become tuples, so the result is hashable."""
    if type(nest) in (tuple, list):
        return tuple([map_leaves(function, item) for item in nest])
    return function(nest)


def swap_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Maps `function` over the leaves of tuples, lists and dicts, which keep their types."""
    if type(nest) in (tuple, list):
        return type(nest)([swap_leaves(function, item) for item in nest])
    if type(nest) is dict:
        return {key: swap_leaves(function, item) for key, item in nest.items()}
    return function(nest)


def map_arguments(
    function: Callable[[Any], Any], args: Any, kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return map_leaves(function, args), {k: map_leaves(function, v) for k, v in kwargs.items()}


def exact(constant: Any) -> Any:
    """Returns a key that tells apart constants that Python calls equal: 1, 1.0, True; 0.0, -0.0."""
    return (repr(constant), None) if type(constant) in (float, bool, complex) else constant
