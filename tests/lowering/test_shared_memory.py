"""IREE would let two values share memory while both are needed."""

import pytest
import torch
from oracle import assert_like_eager
from random_sharing import check_sharing


def test_two_concatenations_that_begin_alike_keep_their_own_ends(device):
    def model(a, b, w):
        s = (a * b).tanh()
        return [torch.cat([s + 1, end]).view(2, 4) @ w for end in (s * a, s * b)]

    assert_like_eager(model, torch.randn(4), torch.randn(4), torch.randn(4, 4), device=device)


def test_gradients_through_two_steps_of_a_gru(device):
    def gradients(x, h, *weights):
        weights = [w.detach().requires_grad_() for w in weights]
        with torch.enable_grad():
            for step in x:
                h = torch.gru_cell(step, h, *weights)
            return torch.autograd.grad(h.square().sum(), weights)

    shapes = [(2, 3, 4), (3, 4), (12, 4), (12, 4), (12,), (12,)]
    assert_like_eager(gradients, *map(torch.randn, shapes), device=device)


def test_a_slice_is_written_after_its_destination(device):
    def model(x, y, z):
        least = x.amin(1)
        t = (x - x.amin(1, keepdim=True)).select_scatter(least, 0, 1)
        return torch.stack([t + 1, t * y, t - z]).amax(0)

    assert_like_eager(model, *torch.randn(3, 4, 4), device=device)


@pytest.mark.parametrize("seed", [1, 7])
def test_programs_that_share_much(seed):
    check_sharing(seed, "cpu")


def test_a_sum_that_each_thread_keeps_to_itself_needs_no_barrier():
    def convolution(x, w):
        return torch.conv2d(x, w).relu()

    x, w = torch.randn(1, 8, 10, 10), torch.randn(8, 8, 3, 3)
    program = assert_like_eager(convolution, x, w, device="vulkan", atol=1e-4, rtol=1e-4)
    code = program.stages["spirv"].to_string()
    assert 'Store "Workgroup"' in code and "ControlBarrier" not in code


def test_threads_that_all_add_to_one_cell_add_once():
    assert_like_eager(torch.msort, torch.randint(9, (5, 10, 5)).byte(), device="vulkan")
