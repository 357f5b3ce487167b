"""Plots the memory of a 7B Llama's decode step against its context, with no weights in memory."""

from pathlib import Path

import torch
import transformers

import explorer

config = transformers.LlamaConfig()  # its defaults are those of the 7B model
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False).half()
    token, cache = torch.ones(1, 1, dtype=torch.long), transformers.DynamicCache(config=config)
    for layer in range(config.num_hidden_layers):
        keys, values = (torch.empty(1, 32, 512, 128, dtype=torch.half) for _ in range(2))
        cache.update(keys, values, layer)


def decode(token: torch.Tensor, cache: transformers.Cache) -> torch.Tensor:
    return model(token, past_key_values=cache).logits


cost = explorer.trace(decode, token, explorer.dynamic(cache, context=2)).lower("cpu").cost()
print(cost.at(context=4096))
plot = cost.plot_memory(context=[512, 4096, 8192, 12288, 16384], capacity=32e9)
plot.save(Path(__file__).with_name("llama-memory.svg"))
