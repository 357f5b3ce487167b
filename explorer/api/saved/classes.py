"""The classes that a saved program names. None is imported: a missing one gets a stand-in."""

from __future__ import annotations

import sys
import types
from collections.abc import Mapping
from typing import Any


class Attributes:
    """Stands in for an object of the model's own class, such as a dataclass or a cache."""

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({listed})"


class Record(dict[Any, Any]):
    """Stands in for a dict that is a dataclass too, as Hugging Face's outputs are."""

    saved_fields: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in self.saved_fields:
            raise AttributeError(f"{type(self).__name__} has no field {name!r}")
        return self.get(name)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def imported(described: Mapping[str, Any]) -> type | None:
    """Returns the class if it is already imported and has no `__del__`, or else None."""
    module = sys.modules.get(described.get("module", ""))
    found = getattr(module, "__dict__", {}).get(described["class"])
    return found if isinstance(found, type) and not hasattr(found, "__del__") else None


def stand_in(described: Mapping[str, Any], base: type = Attributes, **attributes: Any) -> type:
    module = described.get("module", __name__)
    return type(described["class"], (base,), {"__module__": module, **attributes})


def for_object(described: Mapping[str, Any]) -> type:
    """Returns a class, or its stand-in, whose instances can be made by setting attributes."""
    found = imported(described)
    return found if found and _is_plain(found) else stand_in(described)


def is_plain_object(thing: Any) -> bool:
    """Returns whether an object's whole state is in its `__dict__`."""
    return hasattr(thing, "__dict__") and not callable(thing) and _is_plain(type(thing))


def _is_plain(kind: type) -> bool:
    return kind.__new__ in (object.__new__, types.SimpleNamespace.__new__) and not any(
        vars(base).get("__slots__") for base in kind.__mro__
    )
