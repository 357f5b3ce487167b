"""Puts a benchmark's table into the manual."""

import importlib.metadata
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from explorer.target.cpu import PROCESSOR

PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"


def verdict(ratio: float, target: float | None) -> str:
    return "" if target is None else f"≤ {target:.3g}" + (" **missed**" if ratio > target else "")


def picked(names: Iterable[str], words: Sequence[str]) -> list[str]:
    """Returns the names that contain one of the words, in any case, or all if there is no word."""
    listed = list(names)
    found = [x for x in listed if not words or any(word.lower() in x.lower() for word in words)]
    if not found:
        raise SystemExit(f"No row matches {' or '.join(words)}. The rows are: {'; '.join(listed)}.")
    return found


def publish(
    name: str, header: Sequence[str], rows: Iterable[Sequence[str]], is_whole: bool = True
) -> None:
    """Prints each row as it comes. At the end, a whole table replaces the one of that name."""
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    for row in rows:
        lines.append(f"| {' | '.join(row)} |")
        print(lines[-1], flush=True)
    if not is_whole:
        return
    iree = importlib.metadata.version("iree-base-compiler")
    machine = f"{torch.get_num_threads()} threads ({PROCESSOR})"
    lines += ["", f"On {machine}, with torch {torch.__version__} and IREE {iree}."]
    table = "\n".join([f"<!-- {name} -->", *lines, f"<!-- /{name} -->"])
    pattern = f"(?s)<!-- {name} -->.*<!-- /{name} -->"
    PAGE.write_text(re.sub(pattern, lambda _: table, PAGE.read_text("utf-8")), "utf-8")
