"""Measures how time grows with a model and memory with a loop, for docs/performance.md."""

import gc
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
from report import publish, verdict
from torch import nn

import explorer
from explorer import lazy

FEW_LAYERS = 20
FLAT = 1.05


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.up(self.norm(x)).relu())


def stack(layers: int) -> nn.Module:
    return nn.Sequential(*(Block() for _ in range(layers)))


def best_seconds(function: Callable[[], Any]) -> float:
    def once() -> float:
        gc.collect()
        started = time.perf_counter()
        function()
        return time.perf_counter() - started

    return min(once() for _ in range(5))


def seconds_for(layers: int) -> dict[str, float]:
    model, x = stack(layers), torch.randn(4, 16)
    computation = explorer.trace(model, x)
    return {
        "Trace": best_seconds(lambda: explorer.trace(model, x)),
        "MLIR": best_seconds(computation.to_string),
        "Folded drawing": best_seconds(lambda: computation.draw(fit="slide").to_svg()),
    }


def megabytes_over(steps: int, marks_steps: bool) -> tuple[float, float]:
    """Resident memory after a quarter of an Adam run, and at its end."""
    lazy.initialize("cpu")
    model = stack(2).to("lazy")
    optimizer, found = torch.optim.Adam(model.parameters()), []
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(torch.randn(64, 16).to("lazy")).square().mean().backward()
        optimizer.step()
        if marks_steps:
            lazy.mark_step()
        if step in (steps // 4, steps):
            found.append(psutil.Process().memory_info().rss / 2**20)
    lazy.shutdown()
    return found[0], found[1]


def rows() -> Iterator[list[str]]:
    few, many = seconds_for(FEW_LAYERS), seconds_for(10 * FEW_LAYERS)
    for what in few:
        ratio, times = many[what] / few[what], f"{many[what] * 1e3:.0f} / {few[what] * 1e3:.0f} ms"
        compared = f"{10 * FEW_LAYERS} blocks / {FEW_LAYERS}"
        yield [what, compared, times, f"{ratio:.1f}", verdict(ratio, 12)]
    for marks_steps in (True, False):
        early, late = megabytes_over(2000, marks_steps)
        what = "Memory in training" + ("" if marks_steps else ", with no `mark_step`")
        sizes = f"{late:.0f} / {early:.0f} MB"
        yield [what, "Step 2,000 / 500", sizes, f"{late / early:.3f}", verdict(late / early, FLAT)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    publish("growth", ("What", "Compared", "Measured", "Ratio", "Target"), rows())
