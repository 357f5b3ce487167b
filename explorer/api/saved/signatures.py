"""The guards on a program's arguments as JSON.

Objects and classes cannot be the very ones that were traced, so they match by value and by name.
"""

from __future__ import annotations

import contextlib
import json
from typing import Any

from explorer.api.saved import classes, constants
from explorer.api.saved.constants import Unsavable
from explorer.api.saved.paths import disguised, each_string
from explorer.errors import ExplorerError
from explorer.graph import Graph, Source
from explorer.recording.structure import Container, Slot
from explorer.recording.tracing.arguments import Signature


class _SavedSignature(Signature):
    def _compare(self, path: str, part: Any, *rest: Any) -> Any:  # type: ignore[override]
        expected = self.expected[path]
        with contextlib.suppress(Unsavable):
            if not isinstance(expected, Slot) and _text(expected) == _text(part):
                return None
        return super()._compare(path, part, *rest)


def encode(signature: Signature) -> dict[str, Any]:
    for index in signature.pinned:
        raise ExplorerError(
            f"The program cannot be saved: the model also reaches its argument "
            f"{signature.paths[index]} directly, so only that very tensor may be passed. Trace it "
            "with a clone."
        )
    expected = {}
    for path, part in signature.expected.items():
        try:
            expected[path] = _describe(part)
        except Unsavable as kind:
            raise ExplorerError(
                f"The program cannot be saved: its argument {path} holds {kind}, which another "
                "process could not match. Leave it out of the arguments, as in "
                "trace(lambda x: model(x, setting), x)."
            ) from None
    return {
        "positional": signature.positional,
        "expected": expected,
        "tensors": signature.paths,
        "sharing": constants.encode(signature.sharing),
        "layouts": signature.layouts,
    }


def decode(data: dict[str, Any], graph: Graph, source: Source) -> Signature:
    signature = _SavedSignature(
        tuple(data["positional"]),
        types=[value.type for value in graph.inputs[: len(data["tensors"])]],
        paths=data["tensors"],
        sharing=constants.decode(data["sharing"]),
        layouts=data.get("layouts", []),
        source=source,
    )
    for path, part in data["expected"].items():
        if "slot" in part:
            signature.expect(path, Slot(part["slot"]))
        elif "constant" in part:
            signature.expect(path, constants.decode(part["constant"]))
        else:
            signature.expect(path, Container(classes.stand_in(part), tuple(part["keys"]), ()))
    return signature


def _describe(part: Any) -> dict[str, Any]:
    if isinstance(part, Slot):
        return {"slot": part.index}
    if isinstance(part, Container):
        return {"class": part.type.__name__, "keys": part.keys}
    # A model's configuration often holds the folder that it was loaded from.
    return {"constant": each_string(disguised, constants.encode(part, with_modules=False))}


def _text(part: Any) -> str:
    return json.dumps(_describe(part))
