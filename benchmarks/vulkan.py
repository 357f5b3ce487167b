"""Warm inference on Vulkan, beside ncnn on the same driver. Writes docs/performance.md.

`python vulkan.py resnet llama` prints only the rows with those words in their names. Each side has
a process of its own, since a driver's threads would take cores from the other.
"""

import contextlib
import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import models
import torch
from decode_step import decoding, traced
from measurements import Seconds, warm
from report import picked, publish, verdict

import explorer

CNNS = {
    "ResNet-18": models.resnet18,
    "MobileNetV2": models.mobilenet_v2,
    "RegNet": models.regnet,
    "MnasNet": models.mnasnet,
}
OTHERS = {"MiniLM": models.minilm, "Llama, a decode step": models.llama}
HEADER = "Model", "Peer", "Ours / peer", "Ratio", "Target", "First result, ours / peer"
Side = Callable[[torch.Tensor], torch.Tensor]


def in_ncnn(model: Any, x: torch.Tensor) -> Side:
    """Converts the model in the current folder, and runs it in f32."""
    torch.jit.trace(model, x).save("model.pt")
    pnnx = Path(sys.executable).with_name("pnnx")
    command = [pnnx, "model.pt", f"inputshape={list(x.shape)}".replace(" ", ""), "fp16=0"]
    subprocess.run(command, check=True, capture_output=True)
    with contextlib.suppress(OSError):  # ncnn looks for the loader only in the system's folders
        ctypes.CDLL(f"{sys.prefix}/lib/libvulkan.so.1")
    import ncnn

    assert ncnn.get_gpu_count(), "ncnn finds no Vulkan device"
    net = ncnn.Net()
    net.opt.use_vulkan_compute = True
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.load_param("model.ncnn.param")
    net.load_model("model.ncnn.bin")

    def run(x: torch.Tensor) -> torch.Tensor:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(x[0].numpy()).clone())
            return torch.tensor(extractor.extract("out0")[1].numpy()).reshape(1, -1)

    return run


def measured(name: str, side: str) -> Seconds:
    model, inputs = (CNNS | OTHERS)[name]()
    x, eager, started = inputs(), model, time.perf_counter()
    options = {"strict": True, "optimize": side == "ours"}
    if side == "ncnn":
        run = in_ncnn(model, x)
    elif "decode" in name:
        program = traced(model.inner, x).compile("vulkan", **options)
        run, eager = decoding(model.inner, program), decoding(model.inner, model.inner)
    else:
        run = explorer.trace(model, x).compile("vulkan", **options)
    result, first = run(x), time.perf_counter() - started
    torch.testing.assert_close(result, eager(x), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(run(x := inputs()), eager(x), rtol=1e-3, atol=1e-3)
    return warm(inputs, seconds=6, warm=run) | {"first": first}


def in_new_process(name: str, side: str) -> Seconds:
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(("EXPLORER_CACHE", "MESA_SHADER_CACHE_DIR"), folder)
        command = [sys.executable, Path(__file__).resolve(), "--measure", name, side]
        printed = subprocess.check_output(command, text=True, cwd=folder, env=os.environ | caches)
    return json.loads(printed.splitlines()[-1])


def rows(names: Sequence[str]) -> Iterator[list[str]]:
    against_ncnn = []
    for name in names:
        peer, target = ("ncnn", 1.5) if name in CNNS else ("`optimize=False`", 0.5)
        ours, theirs = in_new_process(name, "ours"), in_new_process(name, peer)
        ratio = ours["warm"] / theirs["warm"]
        yield [
            *(name, peer, f"{ours['warm'] * 1000:.3g} / {theirs['warm'] * 1000:.3g} ms"),
            *(f"{ratio:.2f}", verdict(ratio, target)),
            f"{ours['first']:.1f} / {theirs['first']:.1f} s",
        ]
        against_ncnn += [ratio] * (name in CNNS)
        if len(against_ncnn) == len(CNNS) and name in CNNS:
            mean = statistics.geometric_mean(against_ncnn)
            yield ["**Geometric mean**", "ncnn", "", f"**{mean:.2f}**", verdict(mean, 1), ""]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    match sys.argv[1:]:
        case ["--measure", name, side]:
            with torch.no_grad():
                print(json.dumps(measured(name, side)), flush=True)
            if side == "ncnn":
                os._exit(0)  # it crashes as Python tears it down
        case words:
            publish("vulkan", HEADER, rows(picked(CNNS | OTHERS, words)), is_whole=not words)
