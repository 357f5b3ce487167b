"""A scheduled 512×512×512 matmul on mlir-jit, on one thread. Writes docs/performance.md."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
from report import publish, verdict

import explorer

ROUNDS = 9
COLD = """
import time, torch
a, b = torch.randn(2, 512, 512)
started = time.perf_counter()
torch.compile(lambda a, b: a @ b)(a, b)
print(time.perf_counter() - started)
"""


def schedule(depth: int) -> explorer.Schedule:
    lanes = explorer.targets()[0].registers.lanes
    width = lanes * (4 if lanes == 16 else 2)
    return (
        explorer.Schedule(op="aten.mm").tile(0, width, depth).pack(1).tile(4, width, 1).vectorize()
    )


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def row(what: str, peer: str, ours: float, theirs: float, target: float | None) -> list[str]:
    shown = f"{ours * 1000:,.1f} ms / {theirs * 1000:,.1f} ms"
    return [what, peer, shown, f"{ours / theirs:.3g}", verdict(ours / theirs, target)]


def rows(cache: str) -> Iterator[list[str]]:
    a, b = torch.randn(2, 512, 512)
    computation = explorer.trace(lambda a, b: a @ b, a, b)
    plain, fast = (computation.compile("mlir-jit", schedule=x) for x in (None, schedule(128)))
    assert plain.verify(a, b) and fast.verify(a, b)
    rounds = [
        (
            fast.time(a, b),
            plain.time(a, b),
            seconds(lambda: a @ b, 30),
            seconds(lambda: fast(a, b), 30),
        )
        for _ in range(ROUNDS)
    ]
    ours, unscheduled, eager, whole = map(statistics.median, zip(*rounds, strict=True))
    yield row("Four steps", "No schedule", ours, unscheduled, 1 / 30)
    yield row("Four steps", "Eager", ours, eager, 1.5)
    yield row("The same, with its tensors sent to the JIT's process", "Eager", whole, eager, None)

    def edit(depth: int) -> float:
        program = computation.compile("mlir-jit", schedule=schedule(depth))
        assert program.verify(a, b)
        return program.time(a, b)

    edited = statistics.median(seconds(lambda x=x: edit(x)) for x in (32, 64, 256, 512, 100))
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
    cold = float(subprocess.check_output([sys.executable, "-c", COLD], env=environment))
    yield row("From an edit to a verified time", "`torch.compile`, cold", edited, cold, 0.1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as empty:
        os.environ["EXPLORER_CACHE"] = empty
        publish("steering", ("What", "Peer", "Ours / peer", "Ratio", "Target"), rows(empty))
