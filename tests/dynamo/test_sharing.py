"""Tensors that share memory in eager share it under torch.compile, and nobody's memory moves."""

import gc
import itertools
import mmap
import weakref

import numpy
import pytest
import torch
from oracle import assert_close
from torch import nn
from torch._dynamo import graph_break

from explorer.dynamo import weights


def compiled(function, **options):
    return torch.compile(function, backend="explorer", options={"strict": True, **options})


def views_of(y):
    return [
        *(y, y[1:], y.t(), y[:, ::2], y[2], y.view(-1), y.detach(), y.diagonal()),
        *(y.view(torch.int32), y.view(torch.int16)[1], y.view(torch.float64), y[0].expand(2, 4)),
        *(*y.split(2), *y.unbind(1), y.unfold(0, 2, 1), y.as_strided((2, 2), (1, 3), 2)),
    ]


def layout(tensors):
    pairs = itertools.combinations([x.untyped_storage().data_ptr() for x in tensors], 2)
    return [a == b for a, b in pairs], [(x.stride(), x.storage_offset()) for x in tensors]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_views_of_a_result_and_of_an_input_are_eagers(dynamic):
    def function(x):
        return [*views_of(x * 2), *views_of(x), x * 2, x.clone(), (x + 1)[1:]]

    x = torch.randn(5, 4)
    ours = torch.compile(function, backend="explorer", dynamic=dynamic)(x)
    theirs = function(x)
    assert_close(ours, theirs)
    assert layout([x, *ours]) == layout([x, *theirs])


def test_a_write_after_a_graph_break_reaches_every_view(device):
    def function(x):
        x.add_(1)
        y = x.view(2, 2, 2) @ x[:2]
        head, bits, row = y[0], y.view(torch.int32), x[1].view(torch.int32)
        torch.compiler.disable(lambda: (head.zero_(), row.zero_()))()
        return y, bits + 1, x * 1

    ours, theirs = torch.arange(8.0).view(4, 2), torch.arange(8.0).view(4, 2)
    assert_close((compiled(function, device=device)(ours), ours), (function(theirs), theirs))


def test_a_result_in_another_layout_can_be_written_to_in_training():
    def function(x):
        y = x.t().exp() * 2
        graph_break()
        return y.mul_(3).sum()

    x = torch.randn(2, 3, requires_grad=True)
    assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled(function), function)))


def test_as_strided_counts_from_the_start_of_each_calls_storage():
    def function(x):
        return x.as_strided((2,), (1,), 1) * 2

    fast, x = torch.compile(function, backend="explorer"), torch.arange(6.0)
    assert fast(x[:4].clone()).tolist() == [2, 4]
    with pytest.warns(UserWarning, match="slice of a larger tensor"):
        assert_close(fast(x[2:]), function(x[2:]))


def test_an_input_that_is_given_other_memory_has_it():
    def function(x, y):
        x.data = y * 2
        return x + 1

    x, y = torch.zeros(3), torch.ones(3)
    with pytest.warns(UserWarning, match="gives an input other memory"):
        result = torch.compile(function, backend="explorer")(x, y)
    assert_close((result, x), (y * 3, y * 2))


@pytest.mark.parametrize("offset", [8, 5])
def test_a_mapped_weight_stays_where_its_owner_and_numpy_see_it(tmp_path, offset):
    model, x = nn.Linear(4, 4, bias=False), torch.ones(2, 4)
    (path := tmp_path / "weights").write_bytes(bytes(offset) + numpy.ones(16, "f").tobytes())
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    model.weight.data = torch.frombuffer(mapping, dtype=torch.float32, offset=offset).view(4, 4)
    fast, address, array = compiled(model), model.weight.data_ptr(), model.weight.detach().numpy()
    with torch.inference_mode():
        assert fast(x).tolist() == [[4] * 4] * 2
    array[0] = 2
    mapping[-16:] = bytes(16)
    assert fast(x).tolist() == [[8, 4, 4, 0]] * 2 and model.weight.data_ptr() == address


@pytest.mark.parametrize("is_unaligned_at_first", [True, False])
@torch.no_grad()
def test_unaligned_weights_are_read_only_by_code_that_was_compiled_for_them(
    monkeypatch, is_unaligned_at_first
):
    model = nn.Sequential(
        *(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.PReLU(16), nn.Flatten()),
        *(nn.Linear(64, 64), nn.LayerNorm(64)),
    ).eval()
    fast, x, copied = compiled(model), torch.randn(2, 16, 4, 4), []
    if not is_unaligned_at_first:
        fast(x)
    for weight in model.parameters():
        memory = torch.randn(weight.numel() + 1) / 8
        weight.data = torch.from_numpy(memory.numpy()[1:]).view(weight.shape)
    monkeypatch.setattr(weights, "real_values", lambda x: copied.append(x) or x.clone())
    assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
    assert bool(copied) != is_unaligned_at_first


def test_tensors_that_autograd_gets_with_no_copy_are_still_its_own():
    def loss_of(x, a, b):
        kept = x.clone()  # which the compiler may leave out
        return ((a + b) * kept).sin().sum(), (kept * a).exp()

    def gradients(function):
        x, a, b = (torch.linspace(0, n, 2**15).requires_grad_(n > 1) for n in (1, 2, 3))
        for _ in range(2):  # the second pass adds to each gradient in place
            loss, shown = function(given := x.clone(), a, b)
            given.detach().numpy()[:] = 0
            loss.backward()
        shown.detach().resize_(2**16)  # a user's result has memory of its own
        return a.grad, b.grad

    assert_close(gradients(compiled(loss_of)), gradients(loss_of))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cnns_saved_activations_keep_their_channels_last_wherever_they_are_kept(dynamic):
    layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(*layers, nn.Conv2d(32, 16, 3), nn.Tanh(), nn.Flatten())
    fast = torch.compile(model, backend="explorer", dynamic=dynamic, options={"strict": True})
    is_last = []

    def kept(x):
        is_last.append(x.dim() == 4 and not x.is_contiguous())
        return x if len(x.shape) < 4 or len(is_last) < 30 else x.contiguous()

    for _ in range(4):
        x = torch.randn(8, 3, 24, 24)
        expected = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
        with torch.autograd.graph.saved_tensors_hooks(kept, lambda x: x):
            loss = fast(x).square().mean()
        assert_close(
            torch.autograd.grad(loss, list(model.parameters())), expected, atol=1e-4, rtol=1e-3
        )
    assert any(is_last) and len(is_last) > 30


@torch.no_grad()
def test_a_weight_that_is_read_in_place_is_followed_when_it_moves_and_goes_with_its_model():
    model, x = nn.Linear(4, 4, bias=False), torch.eye(4)
    fast = compiled(model)
    for change in (torch.clone, torch.neg, lambda weight: weight.mul_(2)):
        model.weight.data = change(model.weight.data)
        assert_close(fast(x), model(x))
    memory = weakref.ref(model.weight.untyped_storage())
    model.weight = nn.Parameter(torch.ones(4, 4))
    gc.collect()
    assert memory() is None
    assert_close(fast(x), model(x))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16])
def test_a_write_to_a_buffer_of_any_dtype_reaches_the_next_call(dtype):
    class Masked(nn.Module):
        def forward(self, x):
            return x * self.mask

    model, x = Masked(), torch.arange(4.0)
    model.register_buffer("mask", torch.ones(4, dtype=dtype))
    fast = compiled(model)
    for place in range(3):
        model.mask.data[place] = 0
        assert_close(fast(x), model(x))
