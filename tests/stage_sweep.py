"""How well a model's stages are linked and counted. The tests ask this of small models.

`python tests/stage_sweep.py [DEVICE ...]` asks it of ResNet-18 and MiniLM at full size, times
their passes, and prints the table of docs/performance.md. It fails if a figure misses its bound.
"""

import os
import sys
import tempfile
import warnings

import torch
from stage_models import elementwise_kernel
from torch.utils.flop_counter import FlopCounterMode

import explorer
from explorer.analysis.kernels import cost

MATMULS = ("aten.convolution", "aten.addmm", "aten.mm", "aten.bmm")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def counted_by_pytorch(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def check_links(program, model, x):
    """Asserts what must hold of any model, and returns the figures."""
    graph, dispatches = program.graph, program.dispatches
    compute = [op for op in program.stages["linalg"].ops if op.name.startswith("linalg.")]
    compute = [op for op in compute if op.name not in ("linalg.yield", "linalg.index")]
    linked_ops, linked = (sum(bool(x.sources) for x in some) for some in (compute, dispatches))
    assert linked_ops >= 0.95 * len(compute) and linked >= 0.95 * len(dispatches)
    flops = sum(dispatch.matmul_flops for dispatch in dispatches)
    assert flops == counted_by_pytorch(model, x)
    roots = []
    for dispatch in (d for d in dispatches if d.matmul_flops):
        own = dispatch.matmuls  # several, if they were merged
        assert sum(map(cost.flops, own)) == dispatch.matmul_flops, dispatch
        roots += (root.handle for root in own)
        joined = {handle for root in own for handle in _joined_to(root, dispatch, graph)}
        assert set(dispatch.handles) <= joined, dispatch
    assert sorted(roots) == [op.handle for op in graph.ops if op.name.startswith(MATMULS)]
    return {
        "Linalg ops with a source": f"{linked_ops} of {len(compute)}",
        "Dispatches with a source": f"{linked} of {len(dispatches)}",
        "Matmuls and convolutions in one dispatch, with only what is fused": len(roots),
        "Their FLOPs, equal to `FlopCounterMode`'s": f"{flops:,}",
    }


def _joined_to(root, dispatch, graph):
    """The ops that tensors connect to the root, through the dispatch's own ops and views."""
    own = set(dispatch.handles)
    passable = [op for op in graph.ops if op.handle in own or cost.flops(op) == 0]
    values, found = {*root.operands, *root.results}, set()
    while more := [
        op for op in passable if op.handle not in found and values & {*op.operands, *op.results}
    ]:
        found.update(op.handle for op in more)
        values.update(value for op in more for value in (*op.operands, *op.results))
    return found


def _wrong_kernel(computation, x, device, name, shape, module):
    """Gives the op a kernel that computes |x|, for operands of one shape only."""
    rank = range(len(shape))
    indices = ", ".join(f"d{n}" for n in rank)
    kernel = (
        elementwise_kernel("%y = math.absf %x : f32")
        .replace("?x?", "x".join(map(str, shape)))
        .replace("i, j", indices)
        .replace('"parallel", "parallel"', ", ".join('"parallel"' for _ in rank))
    )
    verification = computation.compile(device, kernels={name: kernel}).verify(x)
    assert not verification.ok and verification.op.name.startswith(name), verification
    assert verification.source.module == module, verification
    return {"`verify` finds a wrong kernel in": f"`{module}`"}


def _cpu_seconds(work):
    before = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - before


def _passes(program, compiling):
    def cost_of(name):
        return _cpu_seconds(lambda: repr(program.stages[name].passes())) / compiling

    costs = {name: cost_of(name) for name in list(program.stages)[2:] if name != "asm"}
    dearest = max(costs, key=costs.get)
    return {"The slowest `passes()`, in compiles": f"{costs[dearest]:.1f} ({dearest})"}


def _column(model, x, device, *wrong):
    computation = explorer.trace(model, x)
    # Winograd's kernels do fewer multiplications than PyTorch counts.
    compiling = _cpu_seconds(lambda: computation.compile(device, disable="winograd"))
    program = computation.compile(device, disable="winograd")
    opening = _cpu_seconds(lambda: [stage.ops for stage in program.stages.values()])
    return {
        **check_links(program, model, x),
        **_wrong_kernel(computation, x, device, *wrong),
        "One compile, in CPU seconds": f"{compiling:.1f}",
        "Reading every stage, in compiles": f"{opening / compiling:.1f}",
        **_passes(program, compiling),
    }


def _models():
    import torchvision
    import transformers

    resnet, image = torchvision.models.resnet18().eval(), torch.randn(1, 3, 224, 224)
    yield "ResNet-18", resnet, image, ("aten.relu", (1, 256, 14, 14), "layer3.0.relu")
    # FlopCounterMode does not count the CPU's fused attention.
    minilm = transformers.AutoModel.from_pretrained(MINILM, attn_implementation="eager").eval()
    minilm.encoder.layer[3].intermediate.intermediate_act_fn = torch.nn.ReLU()
    wrong = ("aten.relu", (1, 128, 1536), "encoder.layer.3.intermediate.intermediate_act_fn")
    yield "MiniLM", minilm, torch.randint(1000, (1, 128)), wrong


def main(devices):
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "No given kernel fits")
    columns = {
        f"{name}, {device}": _column(model, x, device, *wrong)
        for name, model, x, wrong in _models()
        for device in devices
    }
    print(f"| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(str(column[row]) for column in columns.values())} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["EXPLORER_CACHE"] = empty
        main(sys.argv[1:] or ["cpu", "vulkan"])
