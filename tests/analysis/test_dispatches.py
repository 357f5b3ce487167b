import pytest
import torch
import torchvision
import transformers
from stage_models import Net, image, line_of, net_program
from torch.utils.flop_counter import FlopCounterMode

import explorer
from explorer.analysis import cost

MATMULS = ("aten.convolution", "aten.addmm", "aten.mm", "aten.bmm")


def counted_by_pytorch(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def test_a_fused_dispatch_has_all_its_sources_and_no_others(device):
    dispatches = [d for d in net_program(device).dispatches if d.matmul_flops]
    assert [{(x.line, x.module) for x in d.sources} for d in dispatches] == [
        {(line_of("conv"), "conv"), (line_of("conv"), "norm"), (line_of("relu"), "")},
        {(line_of("first"), "first")},
        {(line_of("twins[0]"), "twins.0"), (line_of("twins[0]"), "")},
        {(line_of("twins[1]"), "twins.1"), (line_of("twins[1]"), "")},
        {(line_of("last"), "last")},
    ]


def test_geometry_flops_and_bytes(device):
    program = net_program(device)
    (first,) = [d for d in program.dispatches if d.matmul_flops and d.modules == ("first",)]
    assert (first.matmul_flops, first.flops) == (2 * 4 * 512 * 16, 2 * 4 * 512 * 16 + 4 * 16)
    assert first.bytes == 4 * (4 * 512 + 16 * 512 + 16 + 4 * 16)
    assert all(min(*d.workgroups, *d.workgroup_size) >= 1 for d in program.dispatches)
    expected = counted_by_pytorch(Net(), image())
    assert sum(d.matmul_flops for d in program.dispatches) == expected
    assert (
        sum(cost.flops(op) for op in program._graph.ops if op.name.startswith(MATMULS)) == expected
    )


def test_the_ops_of_a_raised_pattern_all_keep_their_lines():
    def softmax(x):
        shifted = x - x.amax(-1, keepdim=True)
        powers = shifted.exp()
        return powers / powers.sum(-1, keepdim=True)

    (dispatch,) = explorer.trace(softmax, torch.randn(4, 32)).compile("cpu").dispatches
    lines = {line_of(code, softmax) for code in ("amax", "exp", "sum")}
    assert {source.line for source in dispatch.sources} == lines


def test_what_depends_on_a_dynamic_size_is_unknown():
    x = explorer.dynamic(torch.randn(4, 8), 0)
    dispatches = explorer.trace(lambda x: x.exp().sum(1).sin(), x).compile("cpu").dispatches
    assert [(d.flops, d.bytes, d.workgroups) for d in dispatches] == [(None, None, None)]
    assert "?" in repr(dispatches)


def test_buffers_live_from_their_writer_to_their_last_reader():
    def model(x, w):
        early = x @ w
        return (early @ w @ w) + early

    x = torch.randn(16, 16)
    dispatches = explorer.trace(model, x, x.clone()).compile("vulkan").dispatches
    assert [(b.first, b.last, b.bytes) for b in dispatches.buffers] == [(0, 2, 1024), (1, 2, 1024)]
    assert dispatches.peak_bytes == max(dispatches.buffers.live_bytes) == 2048
    assert "<svg" in dispatches.buffers._repr_html_()


def resnet():
    return torchvision.models.resnet18().eval(), torch.randn(1, 3, 224, 224)


def minilm():
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, intermediate_size=1536, attn_implementation="eager"
    )
    return transformers.BertModel(config).eval(), torch.randint(1000, (1, 128))


@pytest.mark.parametrize("make", [resnet, minilm])
def test_real_models_are_linked_and_counted(make, device):
    model, x = make()
    program = explorer.trace(model, x).compile(device)
    graph, dispatches = program._graph, program.dispatches
    compute = [op for op in program.stages["linalg"].ops if op.name.startswith("linalg.")]
    compute = [op for op in compute if op.name not in ("linalg.yield", "linalg.index")]
    assert sum(bool(op.sources) for op in compute) >= 0.95 * len(compute)
    assert sum(bool(d.sources) for d in dispatches) >= 0.95 * len(dispatches)
    assert sum(d.matmul_flops for d in dispatches) == counted_by_pytorch(model, x)
    roots = []
    for dispatch in (d for d in dispatches if d.matmul_flops):
        (root,) = [op for op in dispatch.ops if cost.flops(op) == dispatch.matmul_flops]
        roots.append(root.handle)
        assert set(dispatch.handles) <= joined_to(root, dispatch, graph), dispatch
        # Another matmul can be here only by its bias, which is added where its result is used.
        assert all(
            op.operands[0] in graph.weights
            for op in dispatch.ops
            if op.name.startswith(MATMULS) and op is not root
        )
    assert sorted(roots) == [op.handle for op in graph.ops if op.name.startswith(MATMULS)]


def joined_to(root, dispatch, graph):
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
