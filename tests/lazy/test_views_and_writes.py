"""Random sequences of views, writes and steps, against eager."""

import hypothesis
import pytest
import torch
from hypothesis import strategies
from oracle import assert_close, assert_like_eager

import explorer
from explorer import lazy
from explorer.execution.interpreter import evaluate

VIEWS = [
    lambda x, n: x.transpose(0, -1),
    lambda x, n: x.reshape(-1),
    lambda x, n: x.unsqueeze(n % (x.dim() + 1)),
    lambda x, n: x.squeeze(),
    lambda x, n: x[..., n % 2 :: 1 + n % 3],
    lambda x, n: x[n % len(x)],
    lambda x, n: x.diagonal(n % 2),
    lambda x, n: x.expand(2, *x.shape)[n % 2],
    lambda x, n: x.unfold(0, 1, 2),
    lambda x, n: x.chunk(2)[-1],
    lambda x, n: x.as_strided((2,), (1,), n % 2),
    lambda x, n: x.movedim(0, -1).contiguous(),
    lambda x, n: x.detach().t_(),
    lambda x, n: x + n,
]
WRITES = [
    lambda x, y, n: x.add_(n + 1),
    lambda x, y, n: x.fill_(n),
    lambda x, y, n: x.copy_(y.sum()),
    lambda x, y, n: x.masked_fill_(x > n, -1),
    lambda x, y, n: torch.neg(x.clone(), out=x),
    lambda x, y, n: x.__setitem__(torch.tensor([0]), n),
]
STEP = "step"

small = strategies.integers(0, 7)
scripts = strategies.lists(
    strategies.tuples(strategies.sampled_from([*VIEWS, *WRITES * 2, STEP]), small, small),
    min_size=6,
    max_size=14,
)


def seeded(examples):
    return hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],  # shrinking would take a compile for each try
        suppress_health_check=list(hypothesis.HealthCheck),
    )


def play(script, start, step=lambda: None):
    """Every tensor that the script made, and the actions that eager would accept."""
    tensors, accepted = [start], []
    for action, which, n in script:
        x = tensors[-1 - which % len(tensors)]
        try:
            if action is STEP:
                step()
            elif action in VIEWS:
                tensors.append(action(x, n))
            else:
                action(x, tensors[n % len(tensors)], n)
        except (RuntimeError, IndexError, TypeError, ZeroDivisionError):
            continue
        accepted.append((action, which, n))
    return tensors, accepted


def start():
    return torch.arange(24.0).view(2, 3, 4).clone()


@seeded(150)
@hypothesis.given(scripts)
def test_the_recorded_graph_means_what_eager_does(script):
    expected, script = play(script, start())
    recording = explorer.trace(lambda x: play(script, x)[0], start()).recording
    tensors = {recording.graph.inputs[0]: start(), **recording.state}
    evaluate(recording.graph.ops, tensors, {})
    assert_close([tensors[value] for value in recording.returned], expected)


@seeded(8)
@hypothesis.given(scripts)
@pytest.mark.usefixtures("lazy_cpu")
def test_the_lazy_device_agrees_across_steps(script):
    expected, script = play(script, start())
    actual, _ = play(script, start().to("lazy"), lazy.mark_step)
    lazy.mark_step()
    assert_close([x.cpu() for x in actual], expected)


@seeded(3)
@hypothesis.given(scripts)
def test_a_vulkan_program_agrees(script):
    _, script = play(script, start())
    assert_like_eager(lambda x: play(script, x)[0], start(), device="vulkan")
