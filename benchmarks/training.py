"""Training steps by each way in, beside eager and Inductor. Writes docs/performance.md.

`python training.py mlp "first result"` prints only the rows with those words in their names.
"""

import copy
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import models
import torch
from measurements import Seconds, timed, warm
from report import picked, publish, verdict
from torch import nn

import explorer

Batch = tuple[torch.Tensor, torch.Tensor]
Task = tuple[nn.Module, Callable[[], Batch]]
Step = Callable[[Batch], float]

CHECKED_STEPS = 4
FIRST_RESULT = "First result"
WAYS = {
    "inductor": "Inductor",
    "compile": "`torch.compile`",
    "lazy": "Lazy device",
    "traced": "Traced",
}
TARGETS = {"compile": 0.9, "lazy": 0.9}


def resnet18() -> Task:
    import torchvision

    model = torchvision.models.resnet18(num_classes=10)
    return model, lambda: (torch.randn(32, 3, 32, 32), torch.randint(10, (32,)))


def gpt2() -> Task:
    """Has no dropout, so that every way in computes the same losses."""
    import transformers

    sizes = {"n_layer": 4, "n_embd": 256, "n_head": 4, "n_positions": 128, "vocab_size": 4096}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    config = transformers.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0)
    model = models.Logits(transformers.GPT2LMHeadModel(config))
    return model, lambda: (torch.randint(4096, (4, 128)), torch.randint(4096, (4, 128)))


def mlp() -> Task:
    model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))
    return model, lambda: (torch.randn(128, 784), torch.randint(10, (128,)))


def small_cnn() -> Task:
    model, images = models.small_cnn()
    return model, lambda: (images(), torch.randint(10, (64,)))


TASKS = {"ResNet-18": resnet18, "GPT-2": gpt2, "MLP": mlp, "Small CNN": small_cnn}


def trainer(model: nn.Module, way: str) -> Step:
    """Returns a function that takes one AdamW step on a copy of the model, and gives the loss."""
    device = "lazy" if way == "lazy" else "cpu"
    if way == "lazy":
        explorer.lazy.initialize("cpu", strict=True)
    model = copy.deepcopy(model).to(device)
    # With the default eps, a gradient that is only rounding error would move a weight a full step.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-5)
    forward: Any = model
    if way == "inductor":
        forward = torch.compile(model)
    elif way == "compile":
        forward = torch.compile(model, backend=explorer.dynamo.backend, options={"strict": True})

    def step(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = nn.functional.cross_entropy(forward(x).flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def take_step(batch: Batch) -> float:
        nonlocal call
        if way == "traced" and call is step and optimizer.state:  # which its first step makes
            call = explorer.trace(step, *batch).compile("cpu", strict=True)
        loss = call(*(x.to(device) for x in batch))
        if way == "lazy":
            explorer.lazy.mark_step()
        return loss.item()

    call: Any = step
    return take_step


def warm_steps(task: str) -> Seconds:
    """The check repeats one batch, so that the losses agree only if the updates do."""
    model, batches = TASKS[task]()
    sides, batch = {way: trainer(model, way) for way in ("eager", *WAYS)}, batches()
    losses = {way: [step(batch) for _ in range(CHECKED_STEPS)] for way, step in sides.items()}
    gain = losses["eager"][0] - losses["eager"][-1]
    for way in WAYS:
        torch.testing.assert_close(losses[way], losses["eager"], rtol=0, atol=0.02 * gain)
    return warm(batches, seconds=15, **sides)


def first_result(way: str) -> Seconds:
    for name in ("explorer.api.program", "iree.compiler.ir", "torch._inductor.compile_fx"):
        importlib.import_module(name)
    model, batches = resnet18()
    batch = batches()
    seconds, loss = timed(trainer(model, way), batch)
    torch.testing.assert_close(loss, trainer(model, "eager")(batch), rtol=1e-3, atol=0)
    return {way: seconds}


def in_new_process(function: Callable[[str], Seconds], argument: str, **more: str) -> Seconds:
    command = [sys.executable, __file__, "--measure", function.__name__, argument]
    printed = subprocess.check_output(command, text=True, env=os.environ | more)
    return json.loads(printed.splitlines()[-1])


def cold(way: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        caches = dict.fromkeys(("EXPLORER_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), cache)
        return in_new_process(first_result, way, EXPLORER_SHARED_CACHE="", **caches)[way]


def judged(ratio: float, target: float | None) -> str:
    return f"{ratio:.2f} ({verdict(ratio, target)})" if target else f"{ratio:.2f}"


def rows(names: Sequence[str]) -> Iterator[list[str]]:
    ratios = []
    for name in filter(TASKS.__contains__, names):
        seconds = in_new_process(warm_steps, name)
        ratios.append({way: seconds[way] / seconds["eager"] for way in WAYS})
        yield [
            name,
            f"{seconds['eager'] * 1000:.3g} ms",
            *map("{:.2f}".format, ratios[-1].values()),
        ]
    if len(ratios) == len(TASKS):
        means = {way: statistics.geometric_mean(x[way] for x in ratios) for way in WAYS}
        yield ["**Geometric mean**", "", *(judged(means[x], TARGETS.get(x)) for x in WAYS)]
    if FIRST_RESULT in names:
        peer, *ours = map(cold, ("inductor", "compile", "lazy"))
        cells = (f"{x:.1f} s, {judged(x / peer, 0.5)}" for x in ours)
        yield ["ResNet-18's first result, cold", "", f"{peer:.1f} s", *cells, ""]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    match sys.argv[1:]:
        case ["--measure", function, argument]:
            print(json.dumps(globals()[function](argument)))
        case words:
            found = rows(picked([*TASKS, FIRST_RESULT], words))
            publish("training", ("Step", "Eager", *WAYS.values()), found, is_whole=not words)
