import pytest
import torch
import torchvision
import transformers
from stage_models import Net, image, line_of, net_program
from stage_sweep import MATMULS, check_links, counted_by_pytorch
from torch import nn

import explorer
from explorer.analysis.kernels import cost


def test_a_fused_dispatch_has_all_its_sources_and_no_others(device):
    dispatches = [d for d in net_program(device).dispatches if d.matmul_flops]
    assert [{(x.line, x.module) for x in d.sources} for d in dispatches] == [
        {(line_of("conv"), "conv"), (line_of("conv"), "norm"), (line_of("relu"), "")},
        {(line_of("first"), "first")},
        {(line_of("twins[0]"), "twins.0"), (line_of("twins[0]"), "")},
        {(line_of("twins[1]"), "twins.1"), (line_of("twins[1]"), "")},
        {(line_of("last"), "last")},
    ]


@pytest.mark.long_cases("vulkan")
def test_geometry_flops_and_bytes(device):
    program = net_program(device)
    (first,) = [d for d in program.dispatches if d.matmul_flops and d.modules == ("first",)]
    assert (first.matmul_flops, first.flops) == (2 * 4 * 512 * 16, 2 * 4 * 512 * 16 + 4 * 16)
    assert first.bytes == 4 * (4 * 512 + 16 * 512 + 16 + 4 * 16)
    assert all(min(*d.workgroups, *d.workgroup_size) >= 1 for d in program.dispatches)
    expected = counted_by_pytorch(Net(), image())
    assert sum(d.matmul_flops for d in program.dispatches) == expected
    assert (
        sum(cost.flops(op) for op in program.graph.ops if op.name.startswith(MATMULS)) == expected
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


def test_a_padded_input_and_a_memref_live_only_while_they_are_used():
    convolutions = nn.Sequential(*(nn.Conv2d(2, 2, 3, padding=1, bias=False) for _ in range(3)))
    computation = explorer.trace(convolutions, torch.randn(1, 2, 4, 4))
    buffers = computation.compile("cpu", optimize=False).dispatches.buffers
    assert len(buffers) >= 3 and all(x.last - x.first == 1 for x in buffers)
    x = torch.randn(3, 3)
    in_place = explorer.trace(lambda x: (x @ x).relu(), x).compile("mlir-jit", optimize=False)
    assert [d.matmul_flops for d in in_place.dispatches] == [0, 54, 0]
    assert not in_place.dispatches.buffers and in_place.dispatches.peak_bytes == 0


def residual_blocks():
    """Wide enough that the CPU's 3×3 convolutions take our tiled kernel, and the 1×1 does not."""
    shortcut = nn.Sequential(nn.Conv2d(16, 32, 1, 2), nn.BatchNorm2d(32))
    block = torchvision.models.resnet.BasicBlock
    return nn.Sequential(block(16, 32, 2, shortcut), block(32, 32)), torch.randn(1, 16, 48, 48)


def bert_layer():
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 64}
    config = transformers.BertConfig(
        **sizes, vocab_size=99, num_hidden_layers=1, attn_implementation="eager"
    )
    return transformers.BertModel(config), torch.randint(99, (1, 8))


@pytest.mark.parametrize("make", [residual_blocks, bert_layer])
@pytest.mark.long_cases(but="cpu-residual")
def test_the_blocks_of_real_models_are_linked_and_counted(make, device):
    model, x = make()
    program = explorer.trace(model.eval(), x).compile(device)
    check_links(program, model, x)
    is_tiled = any(d.kernel.startswith("packed_") for d in program.dispatches)
    assert is_tiled == (make is residual_blocks)


def test_attention_and_pooling_have_flops_as_recorded():
    def model(q):
        return nn.functional.max_pool2d(nn.functional.scaled_dot_product_attention(q, q, q), 2)

    attention, pooling = explorer.trace(model, torch.randn(2, 3, 8, 4)).graph.ops
    assert cost.flops(attention) == 2 * (2 * 2 * 3 * 8 * 8 * 4)
    assert cost.flops(pooling) == 2 * 3 * 8 * 4


def test_a_shared_constant_does_not_link_a_kernel_to_its_first_user():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 50}
    model = transformers.LlamaModel(transformers.LlamaConfig(**sizes, num_hidden_layers=2))
    ids = torch.ones(1, 8, dtype=torch.long)
    lowered = explorer.trace(model.eval().bfloat16(), ids, use_cache=False).lower("cpu")
    later = [x for x in lowered.dispatches if any("layers.1.mlp" in y for y in x.modules)]
    assert later and not [x for x in later if any(y.startswith("layers.0") for y in x.modules)]
    embedding = [x for x in lowered.dispatches if "embed_tokens" in x.modules]
    assert embedding and not [x for x in embedding if any("layers" in y for y in x.modules)]


def test_a_kernel_does_not_claim_the_op_whose_reshaped_result_it_reads():
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, vocab_size=50, num_hidden_layers=1, use_cache=False)
    model = transformers.LlamaModel(config).eval().requires_grad_(False)
    dispatches = explorer.trace(model, torch.ones(2, 48, dtype=torch.long)).lower().dispatches
    norms = [x.modules for x in dispatches if any(op.name == "aten.rsqrt" for op in x.ops)]
    assert norms == [
        ("layers.0.input_layernorm",),
        ("layers.0.post_attention_layernorm",),
        ("norm",),
    ]


def test_a_kernel_that_adds_a_larger_matmuls_bias_is_named_after_its_own():
    large, small = nn.Linear(64, 16), nn.Linear(8, 16)
    traced = explorer.trace(lambda x, y: large(x) + small(y), torch.ones(4, 64), torch.ones(4, 8))
    dispatches = [x for x in traced.lower(optimize=False).dispatches if x.matmul_flops]
    assert len(dispatches) == 2 == max(sum(map(cost.is_product, x.ops)) for x in dispatches)
    assert all(cost.flops(x.main_op) == x.matmul_flops for x in dispatches)
