"""What a background thread has sent, kept until the browser is known to have it.

Colab delivers a message only while a cell or a callback runs. A browser that waits therefore polls,
and the poll's own callback sends it all again.
"""

from __future__ import annotations

import threading
from collections.abc import Collection
from typing import Any

Message = tuple[dict[str, Any], list[bytes]]


class Outbox:
    def __init__(self) -> None:
        self._replies: dict[str, Message] = {}  # by the id of their request
        self._traits: set[str] = set()
        self._lock = threading.Lock()

    def keep_reply(self, message: Message) -> None:
        with self._lock:
            self._replies[message[0]["id"]] = message

    def keep_trait(self, name: str) -> None:
        with self._lock:
            self._traits.add(name)

    def forget_delivered(self, id: str, awaited: Collection[str]) -> None:
        """Ids begin with the name of one view of the widget, which speaks only for itself."""
        view = id.rpartition("-")[0]
        with self._lock:
            own = {x for x in self._replies if x.rpartition("-")[0] == view}
            for delivered in own.difference(awaited):
                del self._replies[delivered]

    def take(self, awaited: Collection[str]) -> tuple[set[str], list[Message]]:
        """Removes and returns the names of the changed traits, and the replies that are ready."""
        with self._lock:
            traits, self._traits = self._traits, set()
            return traits, [self._replies.pop(id) for id in awaited if id in self._replies]
