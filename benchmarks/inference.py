"""Warm inference beside eager, ONNX Runtime and OpenVINO. Writes docs/performance.md.

`python inference.py resnet lstm` prints only the rows with those words in their names.
"""

import json
import statistics
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import models
import onnxruntime
import openvino
import torch
from measurements import Seconds, warm
from report import picked, publish, verdict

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
    "EfficientNet-B0": Work(models.efficientnet),
    "distilgpt2, 64 tokens": Work(models.distilgpt2),
}
WORK = TUNED | UNSEEN
HEADER = "Model", "Ours", "Over eager", "Over ONNX Runtime", "Over OpenVINO"


def exported(model: Any, x: torch.Tensor, dynamic: int | None) -> bytes:
    shapes = None if dynamic is None else ({dynamic: torch.export.Dim.DYNAMIC},)
    program = torch.onnx.export(model, (x,), dynamic_shapes=shapes, verbose=False)
    return program.model_proto.SerializeToString()


def in_onnx_runtime(file: bytes) -> Callable[..., Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options)
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


def in_openvino(file: bytes) -> Callable[..., Any]:
    """By default it would compute in bf16, where the processor can."""
    options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    core = openvino.Core()
    compiled = core.compile_model(core.read_model(file), "CPU", options)
    return lambda x: torch.from_numpy(compiled(x.numpy())[0])


def measured(work: Work) -> Seconds:
    model, one = work.make()

    def inputs() -> torch.Tensor:
        return torch.cat([one() for _ in range(work.batch)])

    x, other = inputs(), inputs()
    example = x if work.dynamic is None else explorer.dynamic(x, work.dynamic)
    file = exported(model, x, work.dynamic)
    sides = {
        "ours": explorer.trace(model, example).compile("cpu", strict=True),
        "eager": model,
        "onnx": in_onnx_runtime(file),
        "openvino": in_openvino(file),
    }
    for side in sides.values():
        torch.testing.assert_close(side(other), model(other), rtol=1e-3, atol=1e-3)
    return warm(inputs, seconds=12, **sides)


def rows(names: Sequence[str]) -> Iterator[list[str]]:
    ratios = []
    for name in names:
        printed = subprocess.check_output([sys.executable, __file__, "--measure", name], text=True)
        ours, *peers = json.loads(printed.splitlines()[-1]).values()
        ratios.append([ours / peer for peer in peers])
        eager, *others = (f"{x:.2f}" for x in ratios[-1])
        yield [name, f"{ours * 1000:.3g} ms", f"{eager} ({verdict(ratios[-1][0], 1)})", *others]
    eager, onnx, vino = map(statistics.geometric_mean, zip(*ratios, strict=True))
    onnx = f"**{onnx:.2f}** ({verdict(onnx, 0.8)})"
    yield ["**Geometric mean**", "", f"{eager:.2f}", onnx, f"{vino:.2f}"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    match sys.argv[1:]:
        case ["--measure", name]:
            with torch.no_grad():
                print(json.dumps(measured(WORK[name])))
        case words:
            publish("inference", HEADER, rows(picked(WORK, words)), is_whole=not words)
