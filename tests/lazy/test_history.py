import gc

import torch
from stage_models import line_of

from explorer import lazy
from explorer.steps import log


def test_each_new_graph_says_what_changed_and_which_line_cut_it(lazy_cpu):
    def step(size, extra):
        y = torch.ones(size).to("lazy").exp()
        y = y.sin() if extra else y
        lazy.mark_step()
        return y.sum().item()

    for size, extra in ((3, False), (3, False), (5, False), (5, True)):
        step(size, extra)
    steps, reads = lazy.history()[::2], lazy.history()[1::2]
    assert {(x.cut, x.source.line) for x in steps} == {("mark_step", line_of("mark_step", step))}
    assert {(x.cut, x.source.line) for x in reads} == {("read", line_of("item", step))}
    assert steps[0].changes == ("the first graph",)
    assert (steps[1].outcome, steps[1].changes) == ("cache hit", ())
    assert steps[2].changes[0] == "input p0 f32[3] → f32[5]"
    assert steps[3].changes == (f"1 op added (sin) at test_history.py:{line_of('sin', step)}",)
    assert sum(x.outcome == "compiled" for x in lazy.history()) == lazy.metrics().compiles
    assert "f32[3] → f32[5]" in repr(lazy.history())


def test_a_changed_number_is_named(lazy_cpu):
    x = torch.ones(3).to("lazy")
    for scale in (2.0, 3.0, 4.0):
        (x * scale).tolist()
    _, second, third = lazy.history()
    assert "other 2.0 → 3.0" in second.changes[0] and not third.changes


def test_the_history_is_bounded_and_holds_no_weights(lazy_cpu):
    x, seen = torch.ones(3).to("lazy"), []
    log.observers.append(observer := lambda step: seen.append(step.computation is not None))
    try:
        for _ in range(205):
            x.exp().tolist()
    finally:
        log.observers.remove(observer)
    gc.collect()
    history = lazy.history()
    assert seen == [True] * 205 and (len(history), history[-1].number) == (200, 205)
    assert [step.computation is not None for step in history[-2:]] == [False, True]
