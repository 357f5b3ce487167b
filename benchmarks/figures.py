"""What a figure costs as its graph grows, and the memory that a 7B Llama takes to draw.

python benchmarks/figures.py
"""

import resource
import statistics
import time

import torch
import transformers

import explorer


def cpu_seconds() -> float:
    """Graphviz's process included."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def traced(architecture: type, **settings: int) -> explorer.Computation:
    with torch.device("meta"):
        model = architecture(architecture.config_class(use_cache=False, **settings)).eval()
        return explorer.trace(model, torch.zeros(1, 128, dtype=torch.long))


def llama() -> None:
    computation = traced(transformers.LlamaForCausalLM)
    weights = sum(torch.Size(parameter.shape).numel() for parameter in computation.parameters)
    lines = computation.to_string().count("\n")
    computation.draw(fit="slide").to_pdf()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"Llama, {weights / 1e9:.1f}B weights, {lines} lines of MLIR, traced and drawn: "
        f"peak memory {peak:.2f} GB"
    )


def growth() -> None:
    small, large = (traced(transformers.GPT2LMHeadModel, n_layer=n) for n in (13, 136))
    for fit in (None, "slide"):
        costs: dict[explorer.Computation, list[float]] = {small: [], large: []}
        for _ in range(21):
            for computation, seconds in costs.items():
                start = cpu_seconds()
                computation.draw(fit=fit)
                seconds.append(cpu_seconds() - start)
        first, second = map(statistics.median, costs.values())
        print(
            f"fit={fit}: {small} {first:.3f} s; {large} {second:.3f} s; ratio {second / first:.2f}"
        )


if __name__ == "__main__":
    llama()
    growth()
