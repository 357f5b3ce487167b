"""A dict's keys are the user's text, and reach the names of inputs and outputs as they are."""

import html
import random

import torch

import explorer
from explorer.graph.names import dotted

KEYS = ["speed [m/s]", "it's", "a\\b", "both ' and \"", "']['", "[0]", ".hidden", "名", "]"]


def test_any_string_survives_as_a_key():
    generator = random.Random(0)
    for _ in range(500):
        keys = ["".join(generator.choices("[]'\"\\.a0 \n\0é\ud800", k=n)) for n in (4, 0, 7)]
        assert dotted("d" + "".join(f"[{key!r}]" for key in keys)) == ".".join(["d", *keys])


def test_keys_that_are_not_strings():
    assert dotted("d[0][-1][None][('a]', 2)].cache[1.5]") == "d.0.-1.None.('a]', 2).cache.1.5"
    assert dotted("d[torch.float32]['x']") == "d[torch.float32].x"


def test_nested_keys_name_the_inputs():
    batch = {key: {key: [torch.ones(2)]} for key in KEYS}
    computation = explorer.trace(lambda d: sum(x[key][0] for key, x in d.items()), batch)
    assert [x.name for x in computation.parameters] == [f"d.{key}.{key}.0" for key in KEYS]


def test_a_keyword_keeps_its_brackets():
    computation = explorer.trace(lambda **named: -named[KEYS[0]], **{KEYS[0]: torch.ones(2)})
    assert computation.parameters[0].name == KEYS[0]


def test_keys_name_the_outputs_of_a_figure():
    computation = explorer.trace(lambda x: {k: x + n for n, k in enumerate(KEYS)}, torch.ones(2))
    svg = html.unescape(computation.draw(fold=False).to_svg())
    assert [key for key in KEYS if f">{key}<" not in svg] == []
