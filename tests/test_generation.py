"""Text generation by its three routes."""

import pytest
import torch
import transformers
from oracle import assert_close

import explorer
from explorer import lazy

GREEDY = {"do_sample": False, "pad_token_id": 0, "max_new_tokens": 32, "min_new_tokens": 32}
PROMPT = torch.tensor([[32, 17, 31]])


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def tiny():
    sizes = {"vocab_size": 99, "n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.5}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture(params=["tiny", "distilgpt2"])
def model(request):
    if request.param == "tiny":
        return tiny()
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()


@pytest.mark.long_cases("distilgpt2")
def test_through_torch_compile(model):
    torch.compiler.reset()
    explorer.dynamo.reset()
    expected = model.generate(PROMPT, **GREEDY)
    model.forward = torch.compile(model.forward, backend="explorer")
    assert model.generate(PROMPT, **GREEDY).tolist() == expected.tolist()
    metrics = explorer.dynamo.metrics()
    assert sum(bool(step.changes) for step in explorer.dynamo.history()) <= 4
    assert metrics.executions == 32 and not metrics.fallbacks


@pytest.mark.long_cases("distilgpt2")
def test_on_the_lazy_device(model, lazy_cpu):
    expected = model.generate(PROMPT, **GREEDY)
    assert model.to("lazy").generate(PROMPT.to("lazy"), **GREEDY).tolist() == expected.tolist()
    assert lazy.metrics().compiles <= 4 and not lazy.metrics().fallbacks
    assert "dynamic" in str(lazy.history())


@pytest.mark.long_cases("distilgpt2")
def test_with_one_decode_program(model):
    expected = model.generate(PROMPT, **GREEDY | {"min_new_tokens": 0, "eos_token_id": None})
    first = model(PROMPT)
    cache, tokens = first.past_key_values, [first.logits[:, -1:].argmax(-1)]
    computation = explorer.trace(model, tokens[0], past_key_values=explorer.dynamic(cache, 2))
    assert (
        len({size for x in computation.parameters for size in x.shape if not isinstance(size, int)})
        == 1
    )
    inputs = [node.label for node in computation.draw().nodes if node.kind == "input"]
    assert inputs == ["input_ids", "past_key_values"]
    program = computation.compile("cpu", strict=True)
    short = sum(row.flops for row in program.profile(tokens[0], past_key_values=cache).rows)
    for _ in range(31):
        tokens.append(program(tokens[-1], past_key_values=cache).logits.argmax(-1))
    assert torch.cat([PROMPT, *tokens], 1).tolist() == expected.tolist()
    profile = program.profile(tokens[0], past_key_values=cache)
    assert sum(row.flops for row in profile.rows) > short and "<svg" in profile.roofline().svg


def test_a_cache_that_is_written_in_place_is_not_copied():
    model = tiny()
    ours, eagers = (transformers.StaticCache(model.config, max_cache_len=512) for _ in range(2))
    for cache in (ours, eagers):
        model(PROMPT, past_key_values=cache)
    program = explorer.trace(model, PROMPT[:, :1], past_key_values=ours).compile("cpu")
    for token in PROMPT.split(1, 1):
        assert_close(
            *(f(token, past_key_values=x).logits for f, x in ((program, ours), (model, eagers))),
            atol=1e-4,
            rtol=1e-4,
        )
    keys = ours.layers[1].keys
    assert_close(keys, eagers.layers[1].keys, atol=1e-4, rtol=1e-4)
    assert len(program.plan.donated) >= 4 and program.dispatches.peak_bytes < keys.nbytes


@pytest.mark.parametrize("traced_on", [0, 1])
@pytest.mark.long_cases("1")
def test_a_padded_and_an_unpadded_batch_share_a_program(traced_on):
    config = transformers.BertConfig(
        vocab_size=99,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        intermediate_size=48,
    )
    model, ids = transformers.BertModel(config).eval(), torch.randint(99, (2, 5))
    masks = torch.ones(2, 5).long(), torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])
    program = explorer.trace(model, ids, attention_mask=masks[traced_on]).compile("cpu")
    for mask in masks:
        assert_close(dict(program(ids, attention_mask=mask)), dict(model(ids, attention_mask=mask)))
