"""A token of SmolLM2-135M against one read of its weights. Writes docs/performance.md."""

import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from measurements import warm
from report import publish, verdict

import explorer

CACHED_TOKENS = 64


def decoding(model: Any, step: Callable[..., Any]) -> Callable[[torch.Tensor], torch.Tensor]:
    """Each call adds a token to a cache, which starts afresh when it has doubled."""
    start = model(torch.arange(CACHED_TOKENS)[None]).past_key_values
    cache = copy.deepcopy(start)

    def decode(token: torch.Tensor) -> torch.Tensor:
        nonlocal cache
        if cache.get_seq_length() == 2 * CACHED_TOKENS:
            cache = copy.deepcopy(start)
        return step(token, past_key_values=cache).logits

    return decode


def traced(model: Any, token: torch.Tensor) -> explorer.Computation:
    cache = model(token.expand(1, CACHED_TOKENS)).past_key_values
    return explorer.trace(model, token, past_key_values=explorer.dynamic(cache, 2))


def rows() -> Iterator[list[str]]:
    name, token = "HuggingFaceTB/SmolLM2-135M", torch.tensor([[1000]])
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    program = traced(model, token).compile("cpu", strict=True)
    ours, eager = decoding(model, program), decoding(model, model)
    for _ in range(3):
        torch.testing.assert_close(ours(token), eager(token), rtol=1e-3, atol=1e-3)
    weights = torch.cat([x.flatten() for x in model.parameters()])
    seconds = warm(lambda: token, 12, ours=ours, eager=eager, read=lambda _: weights.sum())
    for peer, label, target in (("read", "A sum of its weights", 1.5), ("eager", "Eager", 1)):
        ratio = seconds["ours"] / seconds[peer]
        times = f"{seconds['ours'] * 1000:.3g} / {seconds[peer] * 1000:.3g} ms"
        yield [label, str(len(program.dispatches)), times, f"{ratio:.2f}", verdict(ratio, target)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        publish("decode step", ("Peer", "Dispatches", "Ours / peer", "Ratio", "Target"), rows())
