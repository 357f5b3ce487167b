"""Measures each of our speeds beside its peer, and writes the table in docs/performance.md."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from report import publish, verdict

MEASUREMENTS = str(Path(__file__).with_name("measurements.py"))
ROUNDS = 5
IMPORTS = """
import json, time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import explorer
print(json.dumps({"peer": middle - start, "ours": time.perf_counter() - middle}))
"""

# What is measured, the peer, and the highest ratio that we aim for.
TO_MLIR = "Model to MLIR text", "`torch.export`, decompositions, `FxImporter`", 0.1
FIRST_COMPILE = "First compile, and a stage's text", "Bare `iree-compile`", 1.25
RESTART = "Compile after a restart", "The first compile", 0.1
EDIT = "Compile after a cell edit", "The first compile", 0.1
FIRST_RESULT = "Model to first result", "`torch.compile`, cold", 1 / 3
WARM_CALL = "Warm CPU call", "Bare `iree.runtime`", 1.25
VULKAN = "Warm call on Vulkan", "Bare `iree.runtime`, same driver", None
RECORDING = "Recording a repeated forward pass", "The TorchScript lazy backend", 4.0
TRAINING = "Warm lazy training step", "Eager", 2.0
IMPORT = "`import explorer`", "`import torch`", 0.1


def in_new_process(cache: str, *arguments: str) -> dict[str, float]:
    caches = {"EXPLORER_CACHE": cache, "TORCHINDUCTOR_CACHE_DIR": os.path.join(cache, "inductor")}
    environment = os.environ | caches | {"EXPLORER_SHARED_CACHE": "", "TMPDIR": cache}
    printed = subprocess.check_output([sys.executable, *arguments], env=environment, text=True)
    return json.loads(printed.splitlines()[-1])


def row(what: tuple[str, str, float | None], model: str, ours: float, peer: float) -> list[str]:
    def shown(seconds: float) -> str:
        return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"

    ratio = ours / peer
    times = f"{shown(ours)} / {shown(peer)}"
    return [what[0], what[1], model, times, f"{ratio:.2g}" if ratio < 1 else f"{ratio:.2f}"] + [
        verdict(ratio, what[2])
    ]


def medians(rounds: list[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}


def cold_start(model: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        first = in_new_process(cache, MEASUREMENTS, "cold_start", model)
        restarted = in_new_process(cache, MEASUREMENTS, "first_use", model)
    return first | {"restarted": restarted["compile"]}


def rows_for(model: str, cache: str) -> Iterator[list[str]]:
    def measure(*names: str) -> dict[str, float]:
        found = [in_new_process(cache, MEASUREMENTS, name, model) for name in names]
        return {key: seconds for each in found for key, seconds in each.items()}

    def in_turns(*names: str) -> dict[str, float]:
        """For sides that cannot share a process, since a shared machine's speed drifts."""
        return medians([measure(*names) for _ in range(ROUNDS)])

    if model == "small CNN":
        yield row(TRAINING, model, **measure("training"))
        return
    yield row(TO_MLIR, model, **in_turns("to_mlir", "to_mlir_by_export"))
    first = medians([cold_start(model) for _ in range(ROUNDS)])
    yield row(FIRST_COMPILE, model, first["with stages"], first["peer"])
    yield row(RESTART, model, first["restarted"], first["compile"])
    yield row(EDIT, model, first["again"], first["compile"])
    yield row(FIRST_RESULT, model, first["result"], **measure("torch_compile"))
    if model == "MLP":
        yield row(WARM_CALL, model, **measure("against_bare_runtime"))
    yield row(VULKAN, model, **measure("on_vulkan"))
    yield row(RECORDING, model, **in_turns("recording", "recording_by_torchscript"))


def rows() -> Iterator[list[str]]:
    for model in ("MLP", "ResNet-18", "MiniLM", "small CNN"):
        with tempfile.TemporaryDirectory() as cache:
            yield from rows_for(model, cache)
    with tempfile.TemporaryDirectory() as cache:
        runs = [in_new_process(cache, "-c", IMPORTS) for _ in range(ROUNDS)]
    yield row(IMPORT, "", **medians(runs))


if __name__ == "__main__":
    publish("speed", ("What", "Peer", "Model", "Ours / peer", "Ratio", "Target"), rows())
