"""A model from an ONNX file beside the same model traced. Writes docs/performance.md.

Each row is measured in a process of its own: `python from_onnx.py NAME` prints its results.
"""

import json
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import huggingface_hub
import models
import torch
from measurements import warm
from report import publish, verdict

import explorer

Side = tuple[explorer.Program, Callable[[torch.Tensor], Any]]  # a program, and a call of it


def exported(make: Callable[[], models.Subject]) -> tuple[models.Subject, Side, Side]:
    model, inputs = subject = make()
    file = torch.onnx.export(model, (inputs(),), verbose=False).model_proto
    computations = explorer.open_onnx(file), explorer.trace(model, inputs())
    opened, traced = (x.compile("cpu", strict=True) for x in computations)
    return subject, (opened, opened), (traced, traced)


def published_minilm() -> tuple[models.Subject, Side, Side]:
    """This file has a mask and token types, and leaves both sizes open. So does the trace."""
    model, inputs = subject = models.minilm()
    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    others = torch.ones_like(inputs()), torch.zeros_like(inputs())

    def encode(ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        return model.inner(ids, mask, types).last_hidden_state

    examples = (explorer.dynamic(x, batch=0, length=1) for x in (inputs(), *others))
    computations = explorer.open_onnx(path), explorer.trace(encode, *examples)
    opened, traced = (x.compile("cpu", strict=True) for x in computations)
    return subject, (opened, lambda x: opened(x, *others)), (traced, lambda x: traced(x, *others))


ROWS = {
    "ResNet-18": lambda: exported(models.resnet18),
    "MiniLM": lambda: exported(models.minilm),
    "MiniLM, Xenova's file": published_minilm,
}


def measured(name: str) -> list[float]:
    """Returns each side's seconds, and then its number of dispatches."""
    (model, inputs), *sides = ROWS[name]()
    x = inputs()
    for _, call in sides:
        torch.testing.assert_close(call(x), model(x), rtol=1e-3, atol=1e-3)
    seconds = warm(inputs, seconds=12, opened=sides[0][1], traced=sides[1][1])
    return [*seconds.values(), *(len(program.dispatches) for program, _ in sides)]


def rows() -> Iterator[list[str]]:
    for name in ROWS:
        printed = subprocess.check_output([sys.executable, __file__, name], text=True)
        opened, traced, *counts = json.loads(printed.splitlines()[-1])
        times, ratio = f"{opened * 1000:.3g} / {traced * 1000:.3g} ms", opened / traced
        yield [name, "{} / {}".format(*counts), times, f"{ratio:.2f}", verdict(ratio, 1.15)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if len(sys.argv) > 1:
        with torch.no_grad():
            print(json.dumps(measured(sys.argv[1])))
    else:
        publish("from-onnx", ("Model", "Dispatches", "ONNX / traced", "Ratio", "Target"), rows())
