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


def publish(name: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints each row as it comes, and at the end replaces the table of that name."""
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    for row in rows:
        lines.append(f"| {' | '.join(row)} |")
        print(lines[-1], flush=True)
    iree = importlib.metadata.version("iree-base-compiler")
    machine = f"{torch.get_num_threads()} threads ({PROCESSOR})"
    lines += ["", f"On {machine}, with torch {torch.__version__} and IREE {iree}."]
    table = "\n".join([f"<!-- {name} -->", *lines, f"<!-- /{name} -->"])
    pattern = f"(?s)<!-- {name} -->.*<!-- /{name} -->"
    PAGE.write_text(re.sub(pattern, lambda _: table, PAGE.read_text("utf-8")), "utf-8")
