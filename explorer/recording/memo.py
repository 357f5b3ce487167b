"""What a repeated step would else work out again."""

from __future__ import annotations

from typing import Any, TypeVar

Answer = TypeVar("Answer")

_MOST_ENTRIES = 20_000


class Memo(dict[Any, Answer]):
    """It forgets everything when full, since tracking the oldest entry would slow each lookup.

    Another thread may fill it at any time, so read it with `get`.
    """

    def keep(self, key: Any, answer: Answer) -> Answer:
        if len(self) >= _MOST_ENTRIES:
            self.clear()
        self[key] = answer
        return answer
