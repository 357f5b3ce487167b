"""What a program holds and allocates grows no faster than its job."""

import pytest
import torch
from oracle import assert_like_eager
from torch import nn
from torch.nn import functional

import explorer

CLOSE = {"rtol": 2e-4, "atol": 2e-4}
LENGTH = 512


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def folded_bytes(compiled):
    return sum(x.type.numel * x.type.dtype.itemsize for x in compiled.plan.at_load.outputs)


def test_a_matrix_that_each_step_derives_again_is_folded_and_packed_once():
    cell = nn.utils.parametrizations.weight_norm(nn.Linear(256, 256))

    def unrolled(h):
        for _ in range(6):
            h = functional.linear(h, cell.weight * torch.ones(256, 256).tril()).tanh()
        return h

    program = assert_like_eager(unrolled, x := torch.randn(32, 256), **CLOSE)
    assert cell.weight.nbytes <= folded_bytes(program) < 1.2 * cell.weight.nbytes
    assert (
        sum(op.name == "aten.tril" for op in program.graph.ops if op.handle in program.plan.folded)
        == 6
    )
    assert program.values(x).at(op="tanh").error < 1e-4


def test_constants_that_only_look_equal_stay_apart():
    weight = torch.rand(3) + 1

    def signs(x):
        return x / (weight * 0.0), x / (weight * -0.0), x + weight[:1].exp(), x + weight[1:2].exp()

    assert_like_eager(signs, torch.ones(3))


def test_matrices_that_differ_at_each_step_do_not_crowd_out_other_weights(monkeypatch):
    monkeypatch.setattr("explorer.lowering.passes.constants._SPARE", 0)
    weight, head = torch.randn(64, 64) / 8, torch.randn(64, 64)

    def unrolled(h):
        for step in range(12):
            h = (h @ (weight * 0.9**step)).tanh()
        return h @ head.sin()

    program = assert_like_eager(unrolled, torch.randn(2, 64), **CLOSE)
    assert folded_bytes(program) <= 2 * (weight.nbytes + head.nbytes)
    assert "aten.sin" in [op.name for op in program.plan.at_load.ops]


def test_an_expanded_weight_is_not_folded_at_full_size():
    row = torch.randn(LENGTH)

    def spread(x):
        wide = row.exp().expand(LENGTH, LENGTH)
        return (x * wide).sum(1) + wide.sum(0)

    program = assert_like_eager(spread, torch.rand(LENGTH, 1), **CLOSE)
    assert folded_bytes(program) == row.nbytes


def spread(row):
    return row.expand(1, 2, LENGTH, LENGTH)


PADDING = torch.randn(LENGTH)
MASKS = {
    "an argument": spread,
    "of bools": lambda row: spread(row > 0),
    "a constant": lambda row: spread(PADDING.exp()),
    "inverted and filled": lambda row: (1 - spread(row)).masked_fill(spread(row) > 0, -1e9),
    "cut and turned": lambda row: row.expand(3, 2, LENGTH + 9, LENGTH)[1, None, :, 9:].mT.mT,
    "for each query": lambda row: spread(row.view(-1, 1)).half().float(),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention_reads_an_expanded_mask_without_copying_it(mask):
    def attend(q, row):
        return functional.scaled_dot_product_attention(q, q, q, MASKS[mask](row))

    q = torch.randn(1, 2, LENGTH, 8)
    program = assert_like_eager(attend, q, torch.randn(LENGTH), **CLOSE)
    assert program.dispatches.peak_bytes + folded_bytes(program) < 2 * q.nbytes


def test_attention_reads_expanded_keys_without_copying_them():
    def attend(q, key):
        shared = key.expand(16, 4, LENGTH, 8)
        return functional.scaled_dot_product_attention(q, shared, shared)

    key = torch.randn(LENGTH, 8)
    program = assert_like_eager(attend, torch.randn(16, 4, 3, 8), key, **CLOSE)
    assert program.dispatches.peak_bytes < key.nbytes


def test_a_batch_of_products_reads_an_expanded_matrix_without_copying_it():
    x, matrix = torch.randn(64, 2, 96), torch.randn(96, 96)
    program = assert_like_eager(lambda x, y: x.bmm(y.expand(64, 96, 96)), x, matrix, **CLOSE)
    assert program.dispatches.peak_bytes < 8 * matrix.nbytes


def attend(q, mask):
    return functional.scaled_dot_product_attention(q, q, q, mask)


def largest_allocation(action):
    with torch.profiler.profile(profile_memory=True) as profiler:
        action()
    return max((x.self_cpu_memory_usage for x in profiler.events()), default=0)


def test_an_expanded_buffer_is_traced_held_and_saved_at_its_real_size(tmp_path):
    mask, q = spread(PADDING.clone()), torch.randn(1, 2, LENGTH, 8)
    assert (
        largest_allocation(lambda: explorer.trace(lambda q: attend(q, mask), q)) < mask.nbytes / 8
    )
    program = assert_like_eager(lambda q: attend(q, mask), q, **CLOSE)
    program.save(tmp_path)
    assert (tmp_path / "weights.safetensors").stat().st_size < 2 * PADDING.nbytes
    assert program.dispatches.peak_bytes < 2 * q.nbytes and program.verify(q).ok
    mask[0, 0, 0, 0] += 5
    assert program.verify(q).stale


def test_expanded_state_that_a_call_replaces_keeps_its_full_size():
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.ones(1).expand(LENGTH, LENGTH)

        def forward(self, x):
            self.total = self.total + x
            return self.total.sum(0)

    model, x = Summing(), torch.arange(LENGTH).float()
    program = explorer.trace(model, x).compile("cpu")
    for _ in range(2):
        torch.testing.assert_close(program(x), model(x))


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_an_expanded_argument_is_not_copied_and_a_dense_one_still_serves(is_dynamic, monkeypatch):
    monkeypatch.setattr("explorer.execution.expanded_arguments.WORTH_A_COMPILE", 2**20)
    q, mask = torch.randn(1, 2, LENGTH, 8), spread(PADDING)
    examples = (explorer.dynamic(q, 2), explorer.dynamic(mask, 2, 3)) if is_dynamic else (q, mask)
    program = explorer.trace(attend, *examples).compile("cpu")
    assert largest_allocation(lambda: program(q, mask)) < mask.nbytes / 8
    for each in (mask, mask.mT, torch.randn(mask.shape)):
        torch.testing.assert_close(program(q, each), attend(q, each), **CLOSE)
    assert program.verify(q, mask).ok


def test_torch_compile_does_not_copy_an_expanded_argument(monkeypatch):
    monkeypatch.setattr("explorer.execution.expanded_arguments.WORTH_A_COMPILE", 2**20)
    q, mask = torch.randn(1, 2, LENGTH, 8), spread(PADDING)
    compiled = torch.compile(attend, backend="explorer", options={"strict": True})
    torch.testing.assert_close(compiled(q, mask), attend(q, mask), **CLOSE)
    assert largest_allocation(lambda: compiled(q, mask)) < mask.nbytes / 8
