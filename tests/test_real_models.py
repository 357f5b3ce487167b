import pytest
import torch
import torchvision
import transformers
from architectures import ARCHITECTURES, tensors_in
from oracle import assert_close

import explorer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WITHIN = {"atol": 1e-4, "rtol": 0}


def one_graph(model, device, **kwargs):
    program = explorer.trace(model, **kwargs).compile(device, strict=True)
    assert len(program.plan.compiled) == 1 and not program.fallbacks
    return program


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.long_cases(but="cpu-(bert|gpt2|lstm)|vulkan-(resnet18|llama)")
def test_an_architecture_is_one_compiled_graph(name, device):
    model, kwargs = ARCHITECTURES[name]()
    actual, expected = one_graph(model, device, **kwargs)(**kwargs), model(**kwargs)
    assert type(actual) is type(expected)
    assert_close(tensors_in(actual), tensors_in(expected), **WITHIN)


def test_resnet18_at_full_size():
    model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 224, 224)
    assert_close(one_graph(model, "cpu", x=x)(x), model(x), **WITHIN)


@pytest.mark.long_cases("vulkan")
def test_one_minilm_program_serves_two_padded_sentences(device):
    model = transformers.AutoModel.from_pretrained(MINILM).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    first, second = (
        tokenizer(text, padding="max_length", max_length=16, return_tensors="pt")
        for text in ("The compiler fused three loops into one.", "Lazy tensors wait.")
    )
    program = one_graph(model, device, **first)
    for sentence in (first, second):
        assert_close(dict(program(**sentence)), dict(model(**sentence)), **WITHIN)
