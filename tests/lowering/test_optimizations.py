"""Each optimization: what it changes, and that the results stay eager's."""

import contextlib
import math
import subprocess

import numpy
import pytest
import torch
from layer_programs import every_size_is_large, library_ops
from oracle import assert_like_eager
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import explorer

CLOSE = {"rtol": 2e-4, "atol": 2e-4}


@pytest.fixture(autouse=True)
def large():
    with every_size_is_large(), torch.no_grad():
        yield


def kernels(program):
    return [op.name for op in library_ops(program)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 20, 3, padding=1, bias=False), nn.BatchNorm2d(20)
        self.depthwise, self.head = nn.Conv2d(20, 20, 3, padding=1, groups=20), nn.Linear(20, 24)
        self.norm.running_mean.normal_(), self.norm.running_var.uniform_(0.5, 2)
        self.eval()

    def forward(self, x):
        x = functional.max_pool2d(self.norm(self.stem(x)).relu(), 2)
        return self.head(functional.silu(self.depthwise(x) + x).mean((2, 3)))


def test_a_network_keeps_one_layout_and_each_kernel_has_its_lines_and_flops():
    model, x = Block(), torch.randn(1, 3, 11, 9)
    program = assert_like_eager(model, x, disable="winograd", **CLOSE)
    names = ["packed_convolution", "max_pool", "depthwise_convolution", "gemv"]
    assert kernels(program) == [f"explorer.{name}" for name in names]
    assert len(program.dispatches) == 6  # and the first transposition, and the mean
    assert program.dispatches[1].modules == ("stem", "norm", "")
    with FlopCounterMode(display=False) as counter:
        model(x)
    assert sum(x.matmul_flops for x in program.dispatches) == counter.get_total_flops()
    passes = program.stages["torch"].passes()
    assert [x.name for x in passes][:3] == ["fold-batch-norm", "pack-weights", "row-products"]
    assert "once at load" in str(passes["fold-constants"].diff)
    assert "stem.weight_load" in program.stages["torch"].to_string()
    assert not program.fallbacks and program.verify(x)
    norm = program.values(x).at(module="norm")
    assert norm.ours is not None and norm.error < 1e-5
    by_module = {row.name: row for row in program.profile(x).by_module()}
    assert by_module["stem"].eager > 0 and by_module["depthwise"].eager > 0


def test_a_pass_can_be_left_out():
    computation = explorer.trace(Block(), torch.randn(1, 3, 11, 9))
    lowered = computation.lower(disable="Fold_Batch_Norm, channels-last")
    assert {"fold-batch-norm", "channels-last"}.isdisjoint(x.name for x in lowered.plan.rewrites)
    assert "explorer.max_pool" not in kernels(lowered)
    with pytest.raises(explorer.ExplorerError, match="Did you mean 'fuse-attention'"):
        computation.lower(disable=["fused-attention"])


def test_a_gpus_kernels_give_way_when_its_program_is_compiled_for_a_cpu(tmp_path):
    model, x = Block(), torch.randn(1, 3, 11, 9)
    explorer.trace(model, x).compile("vulkan").save(tmp_path / "saved")
    for device in ("cpu", "vulkan"):
        loaded = explorer.load(tmp_path / "saved", device, recompile=True)
        torch.testing.assert_close(loaded(x), model(x), **CLOSE)
        assert ("gpu.thread_id" in loaded.plan.compiled[0].binary.mlir) == (device == "vulkan")


def test_what_is_packed_is_saved_once_and_runs_anywhere(tmp_path):
    model, x = Block(), torch.randn(2, 3, 11, 9)
    program = explorer.trace(model, explorer.dynamic(x, 0)).compile("cpu")
    program.save(folder := tmp_path / "saved")
    numpy.save(tmp_path / "x.npy", x.numpy())
    subprocess.run(["sh", folder / "run.sh", "x.npy"], cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.tensor(numpy.load(tmp_path / "output0.npy")), model(x))
    for loaded in (explorer.load(folder), explorer.load(folder, "vulkan", recompile=True)):
        torch.testing.assert_close(loaded(x[:1]), model(x[:1]), **CLOSE)


def test_weights_that_a_call_changes_are_not_folded():
    class Drifting(nn.Linear):
        def forward(self, x):
            self.weight.mul_(0.5)
            return super().forward(x) * self.weight.sum()

    model, x = Drifting(20, 24), torch.randn(9, 20)
    program = explorer.trace(model, x).compile("cpu")
    for _ in range(3):
        torch.testing.assert_close(program(x), model(x))


def test_two_models_of_one_shape_keep_their_own_weights():
    models, x = [Block(), Block()], torch.randn(1, 3, 11, 9)
    programs = [explorer.trace(model, x).compile("cpu") for model in models]
    for model, program in zip(models, programs, strict=True):
        torch.testing.assert_close(program(x), model(x), **CLOSE)


def test_infinities_and_nans_go_where_they_do_in_eager():
    layers = nn.Conv2d(2, 17, 3, padding=1), nn.MaxPool2d(2), nn.ReLU6()
    x, (q, k, v) = torch.randn(1, 2, 9, 9), torch.randn(3, 1, 2, 19, 8)
    x[0, 0, 3, 8], x[0, 1, 7, 0], q[0, 0, 2, 1] = math.inf, math.nan, math.nan
    mask = torch.rand(19, 19) > 0.3
    mask[5] = False

    def model(x, q, k, v, mask, net=nn.Sequential(*layers)):  # noqa: B008
        return net(x), functional.scaled_dot_product_attention(q, k, v, mask)

    assert len(kernels(assert_like_eager(model, x, q, k, v, mask, **CLOSE))) == 5


def test_fused_attention_needs_no_room_for_its_scores():
    q = torch.randn(1, 2, 512, 16)
    computation = explorer.trace(functional.scaled_dot_product_attention, q, q + 1, q + 2)
    fused, naive = (computation.lower(disable=x).dispatches for x in ((), "fuse-attention"))
    assert fused.peak_bytes <= q.nbytes < 2 * 512 * 512 * 4 <= naive.peak_bytes
    assert sum(x.matmul_flops for x in fused) == sum(x.matmul_flops for x in naive)


def test_a_long_chain_is_cut_into_equal_kernels():
    def loop(x):
        for _ in range(200):
            x = (x * x).tanh()
        return x

    dispatches = assert_like_eager(loop, torch.full((5,), 3.0)).dispatches
    assert len({x.kernel for x in dispatches}) < len(dispatches)


def test_the_gradient_of_a_loop_over_rows_does_not_copy_the_whole_at_each_step():
    def gradient(x):
        with torch.enable_grad():
            x, y = x.detach().requires_grad_(), torch.zeros(12, 500)
            for row in range(12):
                y[row] = x[row].tanh() + y[row - 1]
            return torch.autograd.grad(y.square().sum(), x)

    program = assert_like_eager(gradient, torch.randn(12, 500), **CLOSE)
    before, after = (
        x.dispatches for x in (program.computation.lower(disable="forward-rows"), program)
    )
    assert sum(x.bytes for x in after) < sum(x.bytes for x in before) / 1.5


def test_a_line_that_was_folded_says_so_in_each_stage():
    weight = torch.randn(3, 3)
    program = assert_like_eager(lambda x: x @ weight.exp(), torch.randn(2, 3))
    for stage in ("torch", "flow"):
        assert "once, at load: aten.exp" in str(program.stages[stage].excerpt(op="exp"))


def test_a_users_own_op_on_weights_runs_in_each_call():
    calls, weight = [], torch.ones(3)

    @torch.library.custom_op("optimizations::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x + len(calls)

    counted.register_fake(torch.empty_like)
    with pytest.warns(explorer.FallbackWarning):
        program = explorer.trace(lambda x: x * counted(weight), weight.clone()).compile("cpu")
    assert not torch.equal(program(weight), program(weight))


def test_a_vulkan_kernel_of_one_thread_has_no_barriers():
    layers, x = nn.Sequential(nn.Conv2d(4, 64, 3, padding=1), nn.ReLU()), torch.randn(1, 4, 7, 7)
    program = assert_like_eager(
        layers, x, device="vulkan", disable="winograd, pack-weights, tile-matmuls"
    )
    compilation = program.plan.compiled[0].binary.compilation
    code = compilation.module("executable-targets").text
    assert '"LocalSize", 1, 1, 1' in code and "ControlBarrier" not in code


@pytest.mark.parametrize("is_large", [False, True], ids=["small", "large"])
def test_an_infinity_reaches_only_its_own_pixels_in_a_transposed_convolution(is_large):
    @torch.enable_grad()
    def model(x):
        image = torch.zeros(1, 8, 13, 11, requires_grad=True)
        (gradient,) = torch.autograd.grad(torch.conv2d(image, square.weight, None, 2, 1), image, x)
        return square(x), line(x[:, :, 3]), sparse(x), gradient

    square, line = nn.ConvTranspose2d(8, 8, 3, 2, 1, 1), nn.ConvTranspose1d(8, 8, 7, 3)
    sparse, x = nn.ConvTranspose2d(8, 8, 2, 3, 0, 2, 2), torch.randn(1, 8, 7, 6)
    x[0, 1, 3, 2] = torch.inf
    with every_size_is_large() if is_large else contextlib.nullcontext():
        assert_like_eager(model, x)


def test_kernels_that_differ_in_the_sign_of_a_zero_are_not_shared():
    layer, x = nn.Linear(19, 35), torch.randn(7, 19)
    with every_size_is_large(), torch.no_grad():
        for zeros in ((0.0, -0.0), (-0.0, 0.0)):
            assert_like_eager(lambda x, y, z=zeros: (layer(x) / z[0], layer(y) / z[1]), x, x + 1)
