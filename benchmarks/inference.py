"""Warm inference beside eager, ONNX Runtime and torch.compile. Writes docs/performance.md.

Each model is measured in a process of its own: `python inference.py NAME` prints its seconds.
"""

import json
import statistics
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import models
import onnxruntime
import torch
from measurements import Seconds, warm
from report import publish, verdict

import explorer


class Work(NamedTuple):
    make: Callable[[], models.Subject]
    dynamic: int | None = None  # the dimension of the input that may have any size
    batch: int = 1


TUNED = {
    "ResNet-18": Work(models.resnet18),
    "MiniLM": Work(models.minilm),
    "MobileNetV2": Work(models.mobilenet_v2),
    "ResNet-18, dynamic batch": Work(models.resnet18, dynamic=0, batch=2),
    "MiniLM, dynamic length": Work(models.minilm, dynamic=1),
    "Llama, one token": Work(models.llama),
    "LSTM": Work(models.lstm),
}
UNSEEN = {
    "ConvNeXt-T": Work(models.convnext),
    "DenseNet-121": Work(models.densenet),
    "distilgpt2, 64 tokens": Work(models.distilgpt2),
}


def in_onnx_runtime(model: Any, x: torch.Tensor, dynamic: int | None) -> Callable[..., Any]:
    shapes = None if dynamic is None else ({dynamic: torch.export.Dim.DYNAMIC},)
    exported = torch.onnx.export(model, (x,), dynamic_shapes=shapes, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


def measured(work: Work) -> Seconds:
    model, one = work.make()

    def inputs() -> torch.Tensor:
        return torch.cat([one() for _ in range(work.batch)])

    x, marked = inputs(), inputs()
    example = x if work.dynamic is None else explorer.dynamic(x, work.dynamic)
    sides = {
        "ours": explorer.trace(model, example).compile("cpu", strict=True),
        "eager": model,
        "onnx": in_onnx_runtime(model, x, work.dynamic),
        "compile": torch.compile(model),
    }
    if work.dynamic is not None:
        torch._dynamo.mark_dynamic(marked, work.dynamic)
    for side in sides.values():
        torch.testing.assert_close(side(marked), model(marked), rtol=1e-3, atol=1e-3)
    return warm(inputs, seconds=12, **sides)


def rows() -> Iterator[list[str]]:
    against_onnx = []
    for name in TUNED | UNSEEN:
        printed = subprocess.check_output([sys.executable, __file__, name], text=True)
        ours, *peers = json.loads(printed.splitlines()[-1]).values()
        ratios = [f"{ours / peer:.2f}" for peer in peers]
        target = f"{verdict(ours / peers[0], 1.25)} of eager" if name in TUNED else "Not tuned on"
        yield [name, f"{ours * 1000:.3g} ms", *ratios, target]
        against_onnx.append(ours / peers[1])
        if len(against_onnx) == len(TUNED):
            mean = statistics.geometric_mean(against_onnx)
            yield ["**Geometric mean**", "", "", f"**{mean:.2f}**", "", verdict(mean, 1)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if len(sys.argv) > 1:
        with torch.no_grad():
            print(json.dumps(measured((TUNED | UNSEEN)[sys.argv[1]])))
    else:
        header = (
            "Model",
            "Ours",
            "Over eager",
            "Over ONNX Runtime",
            "Over `torch.compile`",
            "Target",
        )
        publish("inference", header, rows())
