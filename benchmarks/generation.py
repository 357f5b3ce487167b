"""A warm token of distilgpt2 by each route, beside eager's. Writes docs/performance.md."""

import copy
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
import transformers
from report import publish, verdict

import explorer

TOKENS, ROUNDS = 32, 5
GREEDY = {"do_sample": False, "pad_token_id": 0, "max_new_tokens": TOKENS, "min_new_tokens": TOKENS}
Route = Callable[[], list[int]]


def generating(model: torch.nn.Module, prompt: torch.Tensor) -> Route:
    return lambda: model.generate(prompt, **GREEDY)[0, -TOKENS:].tolist()


def decoding(model: torch.nn.Module, step: Callable[..., object], prompt: torch.Tensor) -> Route:
    """A plain loop, in which eager PyTorch takes the prompt."""

    def route() -> list[int]:
        first = model(prompt)
        cache, tokens = first.past_key_values, [first.logits[:, -1:].argmax(-1)]
        while len(tokens) < TOKENS:
            tokens.append(step(tokens[-1], past_key_values=cache).logits.argmax(-1))
        return [token.item() for token in tokens]

    return route


def row(
    what: str, target: float, ours: Route, eager: Route, compiles: Callable[[], int]
) -> list[str]:
    assert ours() == eager(), what
    count = compiles()
    times: dict[Route, list[float]] = {ours: [], eager: []}
    for _ in range(1 + ROUNDS):
        for route, seconds in times.items():
            time.sleep(0.25)
            started = time.perf_counter()
            route()
            seconds.append((time.perf_counter() - started) / TOKENS)
    mine, theirs = (statistics.median(seconds[1:]) for seconds in times.values())
    shown = f"{mine * 1000:.1f} ms / {theirs * 1000:.1f} ms"
    return [what, str(count), shown, f"{mine / theirs:.2f}", verdict(mine / theirs, target)]


def new_graphs(history: Callable[[], list]) -> Callable[[], int]:
    return lambda: sum(bool(step.changes) and step.outcome != "host" for step in history())


def rows() -> Iterator[list[str]]:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    prompt = torch.tensor([[32, 17050, 318]])  # "A compiler is"
    eager, cache = generating(model, prompt), explorer.dynamic(model(prompt).past_key_values, 2)
    program = explorer.trace(model, prompt[:, :1], past_key_values=cache).compile("cpu")
    loops = (decoding(model, step, prompt) for step in (program, model))
    yield row("One decode program", 1.25, *loops, lambda: 1)
    compiled = copy.deepcopy(model)
    compiled.forward = torch.compile(compiled.forward, backend="explorer")
    ours = generating(compiled, prompt)
    yield row("`torch.compile`", 2, ours, eager, new_graphs(explorer.dynamo.history))
    explorer.lazy.initialize("cpu")
    ours = generating(copy.deepcopy(model).to("lazy"), prompt.to("lazy"))
    yield row("The lazy device", 2, ours, eager, lambda: explorer.lazy.metrics().compiles)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    with torch.no_grad(), tempfile.TemporaryDirectory() as empty:
        os.environ["EXPLORER_CACHE"] = empty  # so that every compile is counted
        publish("generation", ("Route", "Compiles", "Ours / eager", "Ratio", "Target"), rows())
