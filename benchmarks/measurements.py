"""One measurement in a process of its own: `python measurements.py NAME MODEL` prints seconds.

Imports and the making of the model are never timed, on either side.
"""

import copy
import gc
import importlib
import json
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from models import MODELS

import explorer

Seconds = dict[str, float]
Inputs = Callable[[], torch.Tensor]

_OUR_IMPORTS = ("explorer.api.program", "iree.compiler.ir", "torch._dynamo")


def timed(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - started, result


def warm(inputs: Callable[[], Any], seconds: float = 4, **sides: Callable[[Any], Any]) -> Seconds:
    """Medians, on fresh inputs. The sides take turns in bursts, so that noise hits all alike and
    one side's idle threads have stopped spinning before the other is timed."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for side in sides.values():
        side(inputs())
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for name, side in sides.items():
            time.sleep(0.25)
            once, _ = timed(side, inputs())
            more = [timed(side, inputs())[0] for _ in range(min(200, int(0.3 / once)))]
            times[name] += more or [once]
    return {name: statistics.median(found) for name, found in times.items()}


def to_mlir(model: Any, inputs: Inputs) -> Seconds:
    return {"ours": timed(lambda x: explorer.trace(model, x).to_string(), inputs())[0]}


def to_mlir_by_export(model: Any, inputs: Inputs) -> Seconds:
    from iree.compiler.extras.fx_importer import FxImporter

    def convert(x: torch.Tensor) -> str:
        importer = FxImporter()
        importer.import_program(torch.export.export(model, (x,)).run_decompositions())
        return importer.module.operation.get_asm(large_elements_limit=16)

    return {"peer": timed(convert, inputs())[0]}


def first_use(model: Any, inputs: Inputs) -> Seconds:
    """With whatever the cache on disk holds."""
    x = inputs()
    tracing, computation = timed(explorer.trace, model, x)
    compiling, program = timed(computation.compile, "cpu")
    running, _ = timed(program, x)
    opening, _ = timed(lambda: program.stages["linalg"].to_string())
    edited, _ = timed(explorer.trace(model, x).compile, "cpu")
    return {
        "compile": compiling,
        "with stages": compiling + opening,
        "result": tracing + compiling + running,
        "again": edited,
    }


def cold_start(model: Any, inputs: Inputs) -> Seconds:
    """A first use, and at once the bare compiler on the same MLIR."""
    from explorer.compiler.iree.driver import command

    ours = first_use(model, inputs)
    binary = explorer.trace(model, inputs()).compile("cpu").plan.compiled[0].binary
    job = binary.compilation.job
    options = {"input": binary.mlir.encode(), "capture_output": True, "check": True}
    return ours | {"peer": timed(lambda: subprocess.run(command(job), **options))[0]}


def torch_compile(model: Any, inputs: Inputs) -> Seconds:
    importlib.import_module("torch._inductor.compile_fx")
    return {"peer": timed(lambda x: torch.compile(model)(x), inputs())[0]}


def against_bare_runtime(model: Any, inputs: Inputs, device: str = "cpu") -> Seconds:
    """The peer has its weights on the device too, and takes and gives host arrays."""
    import iree.runtime as iree

    from explorer.runtime.drivers.session import Session

    program = explorer.trace(model, inputs()).compile(device, strict=True)
    # The peer's lavapipe spins from the moment it is opened, so ours is timed before that.
    ours = warm(inputs, ours=program) if device == "vulkan" else None
    session = Session("vulkan") if device == "vulkan" else program.device.session
    (segment,), config = program.plan.compiled, iree.Config(device=session.hal)
    module = iree.VmModule.copy_buffer(config.vm_instance, segment.binary.code)
    function = iree.load_vm_module(module, config).graph
    packed = {x: buffer.to_host() for x, buffer in program.executable.preloaded.items()}
    state = {**program.recording.state, **packed}
    weights = [iree.asdevicearray(config.device, state[x]) for x in segment.graph.inputs[1:]]
    place = [x.type.dtype for x in segment.graph.outputs].index(torch.float32)  # not a check's flag

    def bare(x: torch.Tensor) -> Any:
        results = function(x.numpy(), *weights)
        first = results[place] if isinstance(results, tuple | list) else results
        if device == "cpu":
            return first.to_host()
        # `to_host` fails on Vulkan, so the peer borrows our staged copy.
        return session.download(first._buffer_view, first.dtype).copy()

    return ours | warm(inputs, peer=bare) if ours else warm(inputs, ours=program, peer=bare)


def on_vulkan(model: Any, inputs: Inputs) -> Seconds:
    return against_bare_runtime(model, inputs, "vulkan")


def _recording(model: Any, inputs: Inputs) -> float:
    """A forward pass on whichever backend has the lazy device. Its result is dropped unread."""
    model, x = model.to("lazy"), inputs().to("lazy")
    return warm(lambda: x, side=model)["side"]


def recording(model: Any, inputs: Inputs) -> Seconds:
    explorer.lazy.initialize("cpu")
    return {"ours": _recording(model, inputs)}


def recording_by_torchscript(model: Any, inputs: Inputs) -> Seconds:
    importlib.import_module("torch._lazy.ts_backend").init()
    return {"peer": _recording(model, inputs)}


def training(model: Any, inputs: Inputs) -> Seconds:
    def trainer(model: Any, device: str, finish: Callable[[], None]) -> Any:
        optimizer = torch.optim.SGD(model.to(device).parameters(), 0.01, momentum=0.9)

        @torch.enable_grad()
        def step(x: torch.Tensor) -> float:
            optimizer.zero_grad()
            labels = torch.randint(10, (len(x),)).to(device)
            loss = torch.nn.functional.cross_entropy(model(x.to(device)), labels)
            loss.backward()
            optimizer.step()
            finish()
            return loss.item()

        for _ in range(3):
            step(inputs())
        return step

    explorer.lazy.initialize("cpu", strict=True)
    ours = trainer(copy.deepcopy(model), "lazy", explorer.lazy.mark_step)
    return warm(inputs, ours=ours, peer=trainer(model, "cpu", lambda: None))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in _OUR_IMPORTS:
        importlib.import_module(name)
    torch.manual_seed(0)
    model, inputs = MODELS[sys.argv[2]]()
    gc.collect()  # of what the imports left, which would else fall on whatever is timed first
    with torch.no_grad():
        print(json.dumps(globals()[sys.argv[1]](model, inputs)))
