"""Single kernels, and how a compile grows. Writes docs/performance.md."""

import copy
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import models
import torch
from measurements import timed, warm
from report import publish, verdict
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention

import explorer
from explorer.analysis.performance.roofs import roofs_of
from explorer.runtime.devices import open_device

Row = list[str]


def row(what: str, peer: str, ours: float, theirs: float, target: float, unit: str = "ms") -> Row:
    scale = {"ms": 1e3, "s": 1, "MB": 1e-6}[unit]
    both = f"{ours * scale:.3g} / {theirs * scale:.3g} {unit}"
    return [what, peer, both, f"{ours / theirs:.3g}", verdict(ours / theirs, target)]


def checked(model: Any, *inputs: torch.Tensor, **options: Any) -> Any:
    program = explorer.trace(model, *inputs).compile("cpu", strict=True, **options)
    torch.testing.assert_close(program(*inputs), model(*inputs), rtol=1e-3, atol=1e-3)
    return program


def fused_attention() -> Iterator[Row]:
    def inputs() -> list[torch.Tensor]:
        return [torch.randn(1, 8, 1024, 64) for _ in range(3)]

    fused, naive = (checked(attention, *inputs(), disable=x) for x in ((), "fuse-attention"))
    times = warm(inputs, ours=lambda x: fused(*x), eager=lambda x: attention(*x))
    yield row("Attention, 1×8×1024×64", "Eager's fused kernel", *times.values(), 1.25)
    peaks = (x.dispatches.peak_bytes for x in (fused, naive))
    yield row("Its temporary memory", "Ours, not fused", *peaks, 0.1, "MB")


def int8_llama() -> Iterator[Row]:
    sys.path.append(os.path.join(sys.prefix, "apart"))
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, inputs = models.llama()
    quantize_(small := copy.deepcopy(model), Int8WeightOnlyConfig())
    times = warm(inputs, int8=checked(small, inputs()), f32=checked(model, inputs()))
    yield row("Llama with int8 weights, one token", "Ours in f32", *times.values(), 0.6)


def large_product() -> Iterator[Row]:
    def inputs() -> list[torch.Tensor]:
        return [torch.randn(1024, 1024) for _ in range(2)]

    product = checked(torch.mm, *inputs())
    sides = {"ours": lambda x: product(*x), "eager": lambda x: torch.mm(*x)}
    ours, eager = warm(inputs, seconds=8, **sides).values()
    least = 2 * 1024**3 / roofs_of(open_device("cpu"), remeasure=True).peak_flops
    peer = f"At the measured peak, {2 * 1024**3 / least / 1e9:.0f} GFLOP/s"
    yield row("A 1024×1024×1024 matmul", peer, ours, least, 1 / 0.8)
    yield row("The same", "Eager", ours, eager, None)


def compile_seconds(make: Callable[[], Any], x: torch.Tensor) -> float:
    """The least of three, each with an empty cache."""

    def once() -> float:
        with tempfile.TemporaryDirectory() as os.environ["EXPLORER_CACHE"]:
            return timed(explorer.trace(make(), x).lower, "cpu")[0]

    return min(once() for _ in range(3))


def compile_growth() -> Iterator[Row]:
    def encoder(layers: int) -> Callable[[], nn.Module]:
        layer = nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True)
        return lambda: nn.TransformerEncoder(layer, layers).eval()

    def loop(steps: int) -> Callable[[], Any]:
        def unrolled(x: torch.Tensor) -> torch.Tensor:
            for _ in range(steps):
                x = torch.tanh(x @ weight) + x
            return x

        return lambda: unrolled

    weight = torch.randn(16, 16)
    times = (compile_seconds(encoder(n), torch.randn(1, 128, 384)) for n in (24, 2))
    yield row("Compiling an encoder of 24 layers", "One of 2", *times, 2, "s")
    times = (compile_seconds(loop(n), torch.randn(4, 16)) for n in (2000, 200))
    yield row("Compiling a loop of 2,000 steps", "One of 200", *times, 12, "s")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with torch.no_grad():
        parts = fused_attention, int8_llama, large_product, compile_growth
        header = "What", "Peer", "Ours / peer", "Ratio", "Target"
        publish("kernels", header, (each for part in parts for each in part()))
