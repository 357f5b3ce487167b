import pytest
import torch
import transformers
from oracle import assert_close, assert_like_eager
from torch import nn

import explorer
from explorer import GuardError, dynamic
from explorer.errors import FallbackWarning

allow_fallback = pytest.mark.filterwarnings("ignore::explorer.errors.FallbackWarning")


@pytest.mark.parametrize("example", [1, 4])
def test_one_binary_serves_every_batch_size(example, device):
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 5)
    model = nn.Sequential(*layers, nn.Softmax(1)).eval()
    x = torch.randn(example, 2, 6, 6)
    computation = explorer.trace(model, dynamic(x, 0))
    assert "[?,2,6,6]" in computation.to_string() and type(x) is torch.Tensor
    program = computation.compile(device, strict=True)
    for size in (1, 2, 7):
        x = torch.randn(size, 2, 6, 6)
        assert_close(program(x), model(x))


@pytest.mark.long_cases("vulkan")
def test_a_transformer_with_a_free_batch_and_length(device):
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
    )
    model = transformers.BertModel(config).eval()

    def inputs(batch, length):
        mask = torch.ones(batch, length, dtype=torch.long)
        mask[0, -1] = 0
        return torch.randint(50, (batch, length)), mask

    program = explorer.trace(model, *(dynamic(x, 0, 1) for x in inputs(2, 5))).compile(
        device, strict=True
    )
    for sizes in [(1, 9), (3, 3)]:
        args = inputs(*sizes)
        assert_close(dict(program(*args)), dict(model(*args)))


def test_sizes_take_part_in_arithmetic():
    def model(x):
        n = x.shape[0]
        return (
            x.mean(0),
            x[1:].reshape(-1) / n,
            torch.cat([x, x]).cumsum(0)[-1],
            torch.arange(n),
            2 * n,
        )

    program = explorer.trace(model, dynamic(torch.ones(4, 3), 0)).compile(strict=True)
    for size in (2, 9):
        x = torch.randn(size, 3)
        assert_close(program(x), model(x))


def test_a_dynamic_length_can_be_pooled():
    model = nn.MaxPool1d(3, 2, 1)
    program = explorer.trace(model, dynamic(torch.ones(1, 2, 9), 2)).compile(strict=True)
    x = torch.randn(1, 2, 14)
    assert_close(program(x), model(x))


def test_a_line_that_fixes_the_size_is_named():
    with pytest.raises(
        explorer.ExplorerError, match=r"(?s)Dimension 0 of x.*size 4.*x.view\(4, 3\)"
    ):
        explorer.trace(lambda x: x.view(4, 3), dynamic(torch.ones(4, 3), 0))


@pytest.mark.parametrize(
    "model",
    [lambda x: x + 1 if x.shape[0] == 1 else x * 2, lambda x: x.squeeze() * 2, lambda x: x[:2] * 5],
)
def test_code_that_treats_a_size_of_one_apart_is_guarded(model):
    program = explorer.trace(model, dynamic(torch.ones(4, 3), 0)).compile()
    assert program(torch.ones(5, 3)).sum() == 30
    with pytest.raises(GuardError, match="s0 = 1"):
        program(torch.ones(1, 3))


def test_sizes_that_must_agree_are_guarded():
    program = explorer.trace(torch.add, *(dynamic(torch.ones(4), 0) for _ in "ab")).compile()
    assert program(torch.ones(2), torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(GuardError):
        program(torch.ones(2), torch.ones(3))


@allow_fallback
def test_a_shape_that_depends_on_data_may_differ_on_each_call(device):
    def model(x):
        kept = x[x > 0]
        return (kept * 2).softmax(0), kept.sum()

    program = explorer.trace(model, torch.tensor([1.0, -1, 2, 3, -4])).compile(device)
    assert program.fallbacks == {"aten.index.Tensor": 1}
    for values in ([1, 2, 3, 4, 5], [-1, -1, 7, -1, -1], [-1] * 5):
        x = torch.tensor(values, dtype=torch.float32)
        assert_close(program(x), model(x))


def test_a_size_of_zero_runs_in_eager_and_says_so():
    program = explorer.trace(lambda x: (x + 1).sum(0), dynamic(torch.ones(4, 3), 0)).compile()
    with pytest.warns(FallbackWarning, match="size is 0"):
        assert program(torch.ones(0, 3)).tolist() == [0, 0, 0]


@allow_fallback
def test_complex_numbers_are_right(device):
    def model(x):
        z = torch.fft.fft(x * 2)
        z.imag.mul_(2)
        return (z.conj() * 1j).abs() + 1, z.conj().resolve_conj()

    assert_like_eager(model, torch.randn(8), device=device, strict=False)


def test_dynamic_refuses_a_dimension_that_is_not_there():
    with pytest.raises(explorer.ExplorerError, match=r"dimensions of f32\[2\]"):
        dynamic(torch.ones(2), 1)


def test_a_real_number_that_depends_on_a_size_stays_on_the_device(device):
    def scaled(x):
        n = x.shape[0]
        return x * (n / (n - 1)), x / n**0.5, x + 1 / n

    program = explorer.trace(scaled, explorer.dynamic(torch.ones(3), 0)).compile(
        device, strict=True
    )
    torch.testing.assert_close(program(x := torch.randn(7)), scaled(x))
