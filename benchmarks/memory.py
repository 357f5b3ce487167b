"""The peak memory that `cost` predicts, beside the measured one. Writes docs/performance.md.

Each model is measured in a process of its own, as the growth of its resident memory from before
the trace to the peak of its calls. That needs Linux.
"""

import ctypes
import gc
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torchvision
import transformers
from report import publish, verdict

import explorer

# The function, a maker of its inputs, and how those are marked for the trace.
Case = tuple[Callable[..., Any], Callable[[], tuple[Any, ...]], Callable[..., tuple[Any, ...]]]


def resnet(batch: int) -> Case:
    model = torchvision.models.resnet18().eval().requires_grad_(False)
    return model, lambda: (torch.randn(batch, 3, 224, 224),), lambda *inputs: inputs


def decode_step() -> Case:
    """The cache's length is dynamic."""
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=4, vocab_size=8000)
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)

    def step(token: torch.Tensor, cache: Any) -> torch.Tensor:
        return model(token, past_key_values=cache).logits

    def inputs() -> tuple[Any, ...]:
        cache = transformers.DynamicCache(config=config)
        for layer in range(config.num_hidden_layers):
            cache.update(torch.randn(1, 8, 2048, 64), torch.randn(1, 8, 2048, 64), layer)
        return torch.ones(1, 1, dtype=torch.long), cache

    return step, inputs, lambda token, cache: (token, explorer.dynamic(cache, T=2))


def training_step() -> Case:
    sizes = {"n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": 8000, "use_cache": False}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(ids: torch.Tensor) -> torch.Tensor:
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def inputs() -> tuple[Any, ...]:
        return (torch.randint(8000, (8, 128)),)

    step(*inputs())  # which makes the momentum
    return step, inputs, lambda *inputs: inputs


CASES: dict[str, Callable[[], Case]] = {
    "ResNet-18, 1 image": lambda: resnet(1),
    "ResNet-18, 32 images": lambda: resnet(32),
    "A decode step of a 4-layer Llama, 2,048 tokens cached": decode_step,
    "A training step of a 2-layer GPT-2, 8×128 tokens": training_step,
}


def resident(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024


def settle() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def measure(name: str) -> tuple[int, int]:
    function, inputs, marked = CASES[name]()
    # A first round loads the libraries and fills the caches, which are no part of a call.
    first = explorer.trace(function, *marked(*inputs())).compile("cpu")
    predicted = first.cost(*inputs()).peak_bytes
    first(*inputs())
    allocator = first.device.session.hal.allocator
    del first
    gc.collect()
    allocator.trim()  # or the next calls would reuse that round's memory, and seem to need none
    settle()
    before = resident("VmRSS")
    program = explorer.trace(function, *marked(*inputs())).compile("cpu")
    settle()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    for _ in range(3):
        program(*inputs())
    return predicted, resident("VmHWM") - before


def rows() -> Iterator[list[str]]:
    # Otherwise glibc keeps freed tensors of up to 32 MB for later use.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    for name in CASES:
        output = subprocess.check_output([sys.executable, __file__, name], env=environment)
        predicted, measured = json.loads(output)
        error = abs(predicted / measured - 1)
        sizes = (f"{size / 1e6:.0f} MB" for size in (predicted, measured))
        yield [name, *sizes, f"{error:.2f}", verdict(error, 0.2)]


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1])))
    else:
        publish("memory", ("Call", "Predicted", "Measured", "Relative error", "Target"), rows())
