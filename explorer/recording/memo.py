"""A bounded cache for the hot paths of recording."""

from __future__ import annotations

from typing import Any, TypeVar

Answer = TypeVar("Answer")

_MAX_ENTRIES = 20_000


class Memo(dict[Any, Answer]):
    """A dict that is cleared when full, since LRU bookkeeping would slow each lookup.

    Another thread may clear it at any time, so read it with `get`.
    """

    def keep(self, key: Any, answer: Answer) -> Answer:
        if len(self) >= _MAX_ENTRIES:
            self.clear()
        self[key] = answer
        return answer
