"""A result that is passed back to its program stays on the GPU, and still acts as a CPU tensor."""

import copy
import pickle

import numpy
import pytest
import torch
import transformers
from oracle import assert_close

import explorer
from explorer.runtime import buffers
from explorer.runtime.resident import ResidentTensor


@pytest.fixture
def transfers(monkeypatch):
    """The shapes of the tensors that go to a device or come from one."""
    shapes = []
    for name in ("upload", "download"):
        original = getattr(buffers, name)
        noting = lambda x, *more, f=original: shapes.append(tuple(x.shape)) or f(x, *more)  # noqa: E731
        monkeypatch.setattr(buffers, name, noting)
    return shapes


@torch.no_grad()
def test_a_decode_step_moves_only_its_token_and_its_logits(transfers):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 50}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    cache, token = model.eval()(torch.tensor([[3, 4, 5]])).past_key_values, torch.tensor([[7]])
    twin = copy.deepcopy(cache)
    step = explorer.trace(model, token, past_key_values=explorer.dynamic(cache, 2))
    step = step.compile("vulkan")
    for number in range(5):
        transfers.clear()
        logits = step(token + number, past_key_values=cache).logits
        assert_close(logits, model(token + number, past_key_values=twin).logits)
        assert any(len(shape) == 4 for shape in transfers) == (number < 2)
    assert cache.get_seq_length() == 8 and not any(len(shape) == 4 for shape in transfers)
    assert step.verify(token, past_key_values=cache).ok
    assert_close(*(model(token, past_key_values=x).logits for x in (cache, twin)))


def written(x):
    x[1] = 7
    return x


def through_numpy(x):
    x.numpy()[2] = -1
    return x


class Tripled(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 3)
    backward = staticmethod(lambda context, gradient: gradient * 3)


def through_a_function(x):
    weight = torch.ones((), requires_grad=True)
    x[0] += weight
    return torch.autograd.grad(Tripled.apply(x).sum(), weight)[0]


def held_by_a_function(x):
    y = Tripled.apply(x)
    return y + through_a_function(x) + x.detach().numpy()[0]


def read_in_inference_mode(x):
    with torch.inference_mode():
        x.sum()
    return x.add_(1)


USES = {
    "autograd function": through_a_function,
    "first used by a function": held_by_a_function,
    "inference mode": read_in_inference_mode,
    "identity": lambda x: torch.tensor([x.add_(1) is x, x.cpu() is x]),
    "parameter": torch.nn.Parameter,
    "jit": lambda x: torch.jit.trace(torch.nn.ReLU(), x, check_trace=False)(torch.ones(4)),
    "op": lambda x: torch.cat([x, x + 1])[:4],
    "written": written,
    "written through numpy": through_numpy,
    "array": lambda x: torch.from_numpy(numpy.array(x.numpy())),
    "list": lambda x: torch.tensor(x.tolist()),
    "constructor": lambda x: torch.as_tensor(x, dtype=torch.float64).float(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "dlpack": torch.from_dlpack,
    "gradient": lambda x: torch.autograd.grad(x.requires_grad_().square().sum(), x)[0],
    "another program": lambda x: explorer.trace(torch.neg, x).compile("cpu")(x),
    "a program that writes": lambda x: explorer.trace(written, x).compile("vulkan")(x),
    "torch.compile": lambda x: torch.compile(lambda x: x * 3, backend="explorer")(x),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_result_on_the_device_acts_as_a_plain_tensor(use):
    double = explorer.trace(lambda x: x * 2, start := torch.arange(4.0)).compile("vulkan")
    once = double(start)
    resident, plain = double(once), start * 4
    assert (type(once), type(resident)) == (torch.Tensor, ResidentTensor)
    assert torch.equal(use(resident), use(plain))
    assert torch.equal(double(resident), plain * 2)


def test_code_that_takes_a_results_memory_unseen_is_refused():
    double = explorer.trace(lambda x: x * 2, start := torch.arange(4.0)).compile("vulkan")
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.zeros(4).data = double(double(start))
