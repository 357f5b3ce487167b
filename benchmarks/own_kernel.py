"""A 512×512×512 matmul in the kernel language, on one thread. Writes docs/performance.md."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import torch
from report import publish
from steering import COLD, ROUNDS, row, seconds

import explorer
from explorer import language as kl

LANES = explorer.targets()[0].registers.lanes


@explorer.kernel(reference=torch.mm, grid=lambda a, b, COLUMNS: kl.ceil_div(b.shape[1], COLUMNS))
def matmul(a, b, c, ROWS=4, COLUMNS=2 * LANES):  # noqa: ANN001, ANN201
    column, depth = COLUMNS * kl.workgroup_id(0), a.shape[1]
    panel = kl.local((depth, COLUMNS))  # these columns of b, side by side in the cache
    for k in range(depth):
        panel[k] = kl.load(b, (k, column), COLUMNS)
    for top in range(0, a.shape[0], ROWS):
        total = kl.zeros(ROWS, COLUMNS)
        for k in range(depth):
            total += kl.load(a, (top, k), (ROWS, 1)) * kl.load(panel, (k, 0), COLUMNS)
        kl.store(c, (top, column), total)


def rows(cache: str) -> Iterator[list[str]]:
    a, b = torch.randn(2, 512, 512)
    program = explorer.trace(matmul, a, b).compile("cpu", strict=True)
    assert program.verify(a, b)
    rounds = [
        (seconds(lambda: matmul(a, b), 30), seconds(lambda: a @ b, 30)) for _ in range(ROUNDS)
    ]
    ours, eager = map(statistics.median, zip(*rounds, strict=True))
    yield row("A direct call", "Eager", ours, eager, 1 / 0.7)

    def edit(rows: int) -> float:
        edited = explorer.trace(matmul.with_parameters(ROWS=rows), a, b).compile("cpu")
        assert edited.verify(a, b)
        return edited.time(a, b)

    def cold_compile() -> float:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": tempfile.mkdtemp(dir=cache)}
        return float(subprocess.check_output([sys.executable, "-c", COLD], env=environment))

    rounds = [(seconds(lambda x=x: edit(x)), cold_compile()) for x in (1, 2, 3, 5, 8)]
    edited, cold = map(statistics.median, zip(*rounds, strict=True))
    yield row("From an edit to a verified time", "`torch.compile`, cold", edited, cold, 0.1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as empty:
        os.environ["EXPLORER_CACHE"] = empty
        publish("own kernel", ("What", "Peer", "Ours / peer", "Ratio", "Target"), rows(empty))
