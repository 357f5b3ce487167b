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


def rows() -> Iterator[list[str]]:
    trace = tracing(transformers.LlamaForCausalLM)
    llama = trace()
    yield row("A 32-layer Llama: `draw()` against its trace", 3, llama.draw, trace)
    yield row("The same, on a slide", 3, lambda: llama.draw(fit="slide"), trace)
    yield row("500 parallel branches against 50", 12, branches(500).draw, branches(50).draw)
    deep, shallow = (tracing(transformers.GPT2LMHeadModel, n_layer=n)() for n in (130, 13))
    yield row("GPT-2 with 130 layers against 13", 12, deep.draw, shallow.draw)


if __name__ == "__main__":
    publish("drawing", ("What", "Times", "Ratio", "Target"), rows())
