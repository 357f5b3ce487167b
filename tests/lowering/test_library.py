"""The kernels in `kernels/`, on each kind of target and at sizes that leave a remainder."""

import copy
import dataclasses
import math
import random

import pytest
import torch
from layer_programs import KINDS, every_size_is_large, library_ops, random_layers
from oracle import assert_like_eager
from torch import nn
from torch.nn import functional

import explorer
from explorer.graph import Value, map_leaves
from explorer.kernels import gemm, gemv, norm, pool
from explorer.runtime.devices import open_device
from explorer.target import Registers, vulkan

CLOSE = {"rtol": 2e-4, "atol": 2e-4}


@pytest.fixture
def large():
    with every_size_is_large(), torch.no_grad():
        yield


def device_for(name):
    """LLVM splits or joins vectors to suit this processor, and lavapipe runs a real GPU's tiles."""
    registers = {"avx512": Registers(32, 16), "avx2": Registers(16, 8), "neon": Registers(32, 4)}
    device = open_device("cpu" if name in registers else "vulkan")
    if name in registers:
        dots = device.target.dot_dtypes if name == "avx512" else frozenset()
        target = dataclasses.replace(device.target, registers=registers[name], dot_dtypes=dots)
    else:
        kind = "cpu" if name == "software" else "discrete"
        gpu = dataclasses.replace(device.target.gpu, kind=kind)
        target = vulkan.target_for(gpu.portable() if name == "portable" else gpu)
    return dataclasses.replace(device, target=target)


TARGETS = "avx512", "avx2", "neon", "software", "discrete", "portable"
CPU_KINDS = "pooled gradients", "transformer gradients", "recurrent", "narrow"
# In CI each kind of layer meets one CPU and one GPU, and each target two kinds or more.
CASES = [
    pytest.param(kind, target, marks=() if (n - m) % 3 == 0 else pytest.mark.long)
    for n, kind in enumerate(KINDS)
    for m, target in enumerate(TARGETS[: 3 if kind in CPU_KINDS else None])
]


@pytest.mark.parametrize(("kind", "target"), CASES)
def test_random_layers_match_eager(kind, target, large):
    layers = random_layers(random.Random(TARGETS.index(target)), kind)
    assert library_ops(layers.checked(device_for(target)))


def small_layers():
    convolutions = nn.Conv2d(4, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1, groups=32)
    net = nn.Sequential(*convolutions, nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 37, 3, 2, 1))
    linear = nn.Linear(256, 64)

    def model(image, x, q):
        attend = functional.scaled_dot_product_attention
        rows = functional.layer_norm(x, (256,)), x.softmax(-1), x.sum(-1)
        return (
            torch.cat([pooled := net[:4](image), pooled.neg()], 1).relu(),
            net[4](pooled),
            linear(x),
            linear(x[:2]),
            rows,
            attend(q, q, q),
            attend(q[:, :, :1], q, q),
        )

    return model, torch.randn(1, 4, 6, 5), torch.randn(7, 256), torch.randn(1, 2, 9, 8)


@pytest.mark.parametrize(
    "target", ["discrete", *(pytest.param(x, marks=pytest.mark.long) for x in ("software", "avx2"))]
)
def test_the_simulator_finds_no_race_and_a_gpus_weights_are_read_coalesced(target, large):
    ops = library_ops(explorer.trace(*small_layers()).lower(device_for(target).target))
    assert len({op.target.kernel for op in ops}) >= 8
    for op in ops:
        call = op.target
        args = map_leaves(lambda x: torch.randn(x.type.shape) if type(x) is Value else x, op.args)
        simulation = call.kernel.simulate(*args, **call.parameters)
        assert not simulation.problems, simulation
        if call.label != "winograd_output":  # whose reference does not read its products
            torch.testing.assert_close(simulation.result, call(*args), **CLOSE)
        if target == "discrete":
            assert {"packed", "matrix"}.isdisjoint(x.tensor for x in simulation.uncoalesced)


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_an_infinity_or_a_nan_reaches_only_the_results_that_it_does_in_eager(device, large):
    x, layer = torch.randn(1, 6, 9, 9), nn.Conv2d(6, 7, 3, padding=1)
    layer.weight.uniform_(1, 2)
    x[0, 0, 3, 8], x[0, 1, 7, 0], x[0, 2, 0, 0], x[0, 3, 0, 4] = math.inf, math.nan, -math.inf, 1e30

    def model(x, weight):
        return layer(x), functional.conv2d(x, weight)

    program = assert_like_eager(model, x, copy.deepcopy(layer.weight.data), device=device, **CLOSE)
    assert "explorer.winograd_output" in [op.name for op in library_ops(program)]


def test_gradients_match_eager(large):
    def gradients(x, weight):
        with torch.enable_grad():
            x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
            y = functional.conv2d(x, weight, None, (2, 1), (1, 2), (1, 2))
            return torch.autograd.grad(functional.max_pool2d(y, 2).square().sum(), (x, weight))

    x, weight = torch.randn(2, 3, 13, 11), torch.randn(9, 3, 3, 2) / 4
    ops = library_ops(assert_like_eager(gradients, x, weight, **CLOSE))
    assert {"explorer.weight_gradient", "explorer.tiled_convolution"} <= {op.name for op in ops}


@pytest.mark.parametrize(
    ("kind", "seed", "wanted"),
    [
        ("gradients", 9, "weight_gradient depthwise_gradient batch_statistics batch_norm_gradient"),
        ("pooled gradients", 0, "argmax_pool max_pool_gradient winograd_filter"),
        ("transformer gradients", 2, "attention_gradient embedding_gradient layer_norm_gradient"),
        ("written attention", 0, "fused_attention rotary concatenate"),
        ("recurrent", 1, "recurrence"),
        ("narrow", 0, "packed_matmul"),
    ],
)
def test_a_cpus_kernels_pass_the_simulator_and_match_their_references(kind, seed, wanted, large):
    layers = random_layers(random.Random(seed), kind)
    inputs, target = layers.inputs(5), device_for("avx512").target
    ops = library_ops(explorer.trace(layers.model, *inputs).lower(target))
    assert set(wanted.split()) <= {op.target.label for op in ops}

    def random_like(x):
        if type(x) is not Value:
            return x
        is_float = x.type.dtype.is_floating_point
        return (torch.randn(x.type.shape) if is_float else torch.randint(3, x.type.shape)).to(
            x.type.dtype
        )

    for op in (op for op in ops if op.target.label in wanted):
        args = map_leaves(random_like, op.args)
        if op.target.label == "max_pool_gradient":  # whose places must lie in their windows
            image = torch.randn(
                op.results[0].type.shape[0], *op.target.parameters["size"], args[0].shape[-1]
            )
            places = functional.max_pool2d_with_indices(
                image.movedim(-1, 1), *op.target.parameters["window"]
            )[1]
            args = args[0], places.movedim(1, -1).contiguous(), args[2]
        simulation = op.target.kernel.simulate(*args, **op.target.parameters)
        assert not simulation.problems, simulation
        torch.testing.assert_close(
            simulation.result, op.target(*args), rtol=2e-3, atol=2e-3, equal_nan=True
        )


def test_written_out_attention_is_fused_only_if_nothing_else_needs_its_weights(large):
    def attend(q, is_hidden, also_weights):
        weights = (q @ q.mT).masked_fill(is_hidden, -math.inf).softmax(-1)
        return weights @ q, weights if also_weights else None

    q, is_hidden = torch.randn(2, 3, 9, 8), torch.ones(9, 9, dtype=torch.bool).triu()
    for also_weights in (False, True):
        program = explorer.trace(attend, q, is_hidden, also_weights).compile("cpu")
        given = q, is_hidden, also_weights
        torch.testing.assert_close(program(*given), attend(*given), equal_nan=True, **CLOSE)
        assert program(*given)[0][:, :, 0].isnan().all()  # as eager's softmax of a hidden row is
        assert (
            any(x.name == "explorer.fused_attention" for x in library_ops(program)) != also_weights
        )


def test_dot_products_are_left_out_for_a_processor_that_may_lack_them(tmp_path, monkeypatch):
    layer, x = nn.Linear(256, 256, dtype=torch.bfloat16), torch.randn(64, 256).bfloat16()
    computation, device = explorer.trace(layer, x), open_device("cpu")
    has_dots = x.dtype in device.target.dot_dtypes
    assert ("vdpbf16ps" in computation.lower("cpu").plan.compiled[0].binary.mlir) == has_dots
    flagged = computation.lower("cpu", flags=["--iree-llvmcpu-target-cpu=x86-64-v3"])
    assert "vdpbf16ps" not in flagged.plan.compiled[0].binary.mlir
    computation.compile(device).save(tmp_path / "saved")
    monkeypatch.setattr(device, "target", device_for("avx2").target)
    loaded = explorer.load(tmp_path / "saved", recompile=True)
    assert "vdpbf16ps" not in loaded.plan.compiled[0].binary.mlir
    torch.testing.assert_close(loaded(x), layer(x), rtol=0.02, atol=0.02)


def test_a_batch_norm_in_training_loses_no_digits_to_a_large_mean(large):
    layer, x = nn.Conv2d(3, 3, 1), torch.randn(4, 3, 9, 9)
    layer.weight.copy_(torch.diag(torch.tensor([1.0, 1, 0]))[..., None, None])
    layer.bias.copy_(torch.tensor([0, 4096, 1e6 / 3]))
    model = nn.Sequential(layer, nn.BatchNorm2d(3))
    program = explorer.trace(model, x).compile("cpu")
    assert "explorer.batch_statistics" in [op.name for op in library_ops(program)]
    y = program(x)
    assert not y[:, 2].any()
    torch.testing.assert_close(y[:, :2], model(x)[:, :2], atol=1e-3, rtol=0)


def test_only_large_ops_leave_linalg_and_each_choice_can_be_turned_off():
    def kernels(size, **options):
        square = torch.ones(size, size)
        return len(library_ops(explorer.trace(torch.mm, square, square + 1).lower(**options)))

    assert kernels(256) == 1
    assert kernels(256, optimize=False) == kernels(256, disable="tile-matmuls") == kernels(16) == 0


def test_a_user_can_call_a_kernel_of_the_library_with_another_tile():
    x, matrix, image = torch.randn(13, 50), torch.randn(50, 37), torch.randn(1, 5, 7, 19)
    pooled = functional.max_pool2d(image.movedim(-1, 1), 3, 1, 1).movedim(1, -1)
    for ours, expected in [
        (gemm.tiled_gemm(x, matrix, (), MR=4, NR=8), x @ matrix),
        (gemm.packed_gemm(x, gemm.pack(matrix, 8), (), MR=3, columns=37), x @ matrix),
        (gemv.gemv(x, matrix, (), transposed=False), x @ matrix),
        (norm.softmax(x, W=4), x.softmax(-1)),
        (pool.channelwise(image, None, (), takes_maximum=True), pooled),
    ]:
        torch.testing.assert_close(ours, expected, **CLOSE)
