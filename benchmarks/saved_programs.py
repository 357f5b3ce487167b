"""Saves ResNet-18, loads it in a fresh process and runs it with IREE alone; then logs and replays.

python benchmarks/saved_programs.py
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
import torchvision

import explorer
from explorer import lazy

FRESH = "import explorer, numpy; numpy.save('fresh', explorer.load('resnet')(numpy.load('x.npy')))"


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    """In CPU seconds, the compiler's included."""
    before = sum(os.times()[:4])
    return function(), sum(os.times()[:4]) - before


def megabytes(folder: str) -> float:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()) / 1e6


def saved_resnet() -> None:
    model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 224, 224)
    program, compiling = timed(lambda: explorer.trace(model, x).compile("cpu"))
    _, saving = timed(lambda: program.save("resnet"))
    program = None  # or the loaded one would share its module
    _, loading = timed(lambda: explorer.load("resnet"))
    weights = sum(tensor.nbytes for tensor in model.state_dict().values()) / 1e6
    print(f"folder: {megabytes('resnet'):.1f} MB, for {weights:.1f} MB of weights")
    print(f"trace and compile {compiling:.2f} s, save {saving:.2f} s, load {loading:.2f} s")
    print(f"load takes {loading / compiling:.1%} of trace and compile")
    numpy.save("x.npy", x.numpy())
    subprocess.run([sys.executable, "-c", FRESH], check=True)
    subprocess.run(["sh", "resnet/run.sh", "x.npy"], check=True, stdout=subprocess.DEVNULL)
    expected = model(x).detach().numpy()
    for way, file in (("fresh process", "fresh.npy"), ("iree-run-module", "output0.npy")):
        print(f"{way}: largest error against eager {abs(numpy.load(file) - expected).max():.1e}")
        numpy.testing.assert_allclose(numpy.load(file), expected, atol=1e-4)


def logged_training(steps: int = 20) -> None:
    lazy.initialize("cpu")
    layers = torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    model = torch.nn.Sequential(*layers).to("lazy")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train() -> None:
        for _ in range(steps):
            x, y = torch.randn(64, 784).to("lazy"), torch.randint(10, (64,)).to("lazy")
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            lazy.mark_step()

    train()
    _, plain = timed(train)
    with explorer.record_calls("calls"):
        _, logged = timed(train)
    print(f"{steps} logged steps: {megabytes('calls'):.1f} MB, {logged / plain:.1f}x the CPU time")
    subprocess.run(["explorer", "replay", "calls", "--device", "vulkan"], check=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EXPLORER_CACHE"] = str(Path(folder, "cache"))
        os.chdir(folder)
        saved_resnet()
        logged_training()
