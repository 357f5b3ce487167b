"""Runs a small model's AArch64 code under QEMU, against eager PyTorch.

It needs Debian's qemu-user and libstdc++6-arm64-cross, and fetches IREE's runtime for AArch64.
"""

import importlib.metadata
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy
import torch
from torch import nn

import explorer
from explorer.execution.interpreter import evaluate


def fetch_runner(folder: Path) -> Path:
    wanted = f"iree-base-runtime=={importlib.metadata.version('iree-base-runtime')}"
    options = ["--platform=manylinux_2_28_aarch64", "--only-binary=:all:", "--no-deps", "-q"]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", wanted, *options], cwd=folder, check=True
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder)
    runner = next(folder.rglob("iree-run-module"))
    runner.chmod(0o755)
    return runner


def main(folder: Path) -> None:
    torch.manual_seed(0)
    layers = nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2)
    model = nn.Sequential(*layers, nn.Linear(256, 10), nn.Softmax(-1)).eval()
    x = torch.randn(1, 16, 32, 32)
    computation = explorer.trace(model, x)
    lowered = computation.lower("aarch64")
    (segment,) = lowered.plan.compiled
    (folder / "model.vmfb").write_bytes(segment.binary.code)
    given = dict(zip(lowered.plan.inputs, (x, *computation.recording.state.values()), strict=True))
    evaluate(lowered.plan.at_load.ops, given, {})
    for number, value in enumerate(segment.graph.inputs):
        numpy.save(folder / f"{number}.npy", given[value].detach().numpy())
    command = ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu", fetch_runner(folder)]
    command += ["--module=model.vmfb", "--device=local-sync", "--function=graph", "--output=@y.npy"]
    inputs = [f"--input=@{number}.npy" for number in range(len(segment.graph.inputs))]
    subprocess.run([*command, *inputs], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    found, expected = torch.from_numpy(numpy.load(folder / "y.npy")), model(x).detach()
    torch.testing.assert_close(found, expected)
    print(lowered.dispatches, f"Largest error: {(found - expected).abs().max():.2g}", sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
