"""What a figure costs beside its trace, and as its graph grows. Writes docs/performance.md."""

import resource
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import transformers
from report import publish, verdict

import explorer

ROUNDS = 5


def cpu_seconds() -> float:
    """Graphviz's process included."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def row(what: str, target: float | None, *sides: Callable[[], object]) -> list[str]:
    costs: list[list[float]] = [[], []]
    for _ in range(1 + ROUNDS):
        for side, seconds in zip(sides, costs, strict=True):
            start = cpu_seconds()
            side()
            seconds.append(cpu_seconds() - start)
    ours, peer = (statistics.median(seconds[1:]) for seconds in costs)
    ratio = ours / peer
    return [what, f"{ours:.3f} s / {peer:.3f} s", f"{ratio:.2f}", verdict(ratio, target)]


def tracing(architecture: type, **settings: int) -> Callable[[], explorer.Computation]:
    with torch.device("meta"):
        model = architecture(architecture.config_class(use_cache=False, **settings)).eval()
        ids = torch.zeros(1, 128, dtype=torch.long)
    return lambda: explorer.trace(model, ids)


def branches(count: int) -> explorer.Computation:
    def fan(x: torch.Tensor) -> torch.Tensor:
        shared = x.relu()
        return torch.stack([(shared * (i + 2)).sin() for i in range(count)]).sum(0)

    return explorer.trace(fan, torch.randn(16))


def opening(loops: int) -> Callable[[], object]:
    """A function of so many loops, each with ten ops and a location, no two of them alike."""
    lines = ["func.func @main(%v0: tensor<4xf32>) -> tensor<4xf32> {"]
    for n in range(loops):
        lines += [
            f"%v{n + 1} = affine.for %i = 0 to {n + 2} iter_args(%t0 = %v{n}) -> tensor<4xf32> {{"
        ]
        place = f'loc("jit(f)/layer_{n // 10}/exp"("net.py":{n + 1}:1))'
        lines += (f"%t{k + 1} = math.exp %t{k} : tensor<4xf32> {place}" for k in range(8))
        lines += [f"affine.yield %t8 : tensor<4xf32> }} {place}"]
    text = "\n".join([*lines, f"return %v{loops} : tensor<4xf32>", "}"])
    return lambda: explorer.open_mlir(text).draw()


def rows() -> Iterator[list[str]]:
    trace = tracing(transformers.LlamaForCausalLM)
    llama = trace()
    yield row("A 32-layer Llama: `draw()` against its trace", 3, llama.draw, trace)
    yield row("The same, on a slide", 3, lambda: llama.draw(fit="slide"), trace)
    yield row("500 parallel branches against 50", 12, branches(500).draw, branches(50).draw)
    deep, shallow = (tracing(transformers.GPT2LMHeadModel, n_layer=n)() for n in (130, 13))
    yield row("GPT-2 with 130 layers against 13", 12, deep.draw, shallow.draw)
    yield row("Opening and drawing MLIR: 5,000 ops against 500", 12, opening(500), opening(50))


if __name__ == "__main__":
    publish("drawing", ("What", "Times", "Ratio", "Target"), rows())
