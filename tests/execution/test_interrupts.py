"""After an interrupt, a call's writes have all happened or none has, and none comes later."""

import gc
import inspect
import itertools
import signal
import sys
import threading

import pytest
import torch
from torch import nn

import explorer
from explorer import lazy


def is_interrupted(function, step):
    """Sends SIGINT at the `step`th point where Python takes one: as a function of ours starts, or
    as C code returns to one. Returns False if the function had fewer."""
    steps, folder = itertools.count(), explorer.__path__[0]

    def profile(frame, event, _):
        is_ours = frame.f_code.co_filename.startswith(folder)
        # No context manager in Python, torch.no_grad included, survives one as its exit starts.
        # A generator is also "called" to be closed, which takes no interrupt.
        is_start = event == "call" and frame.f_code.co_name != "__exit__"
        is_start &= not frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_ours and (is_start or event == "c_return") and next(steps) == step:
            signal.raise_signal(signal.SIGINT)

    gc.disable()  # Python drops an interrupt that lands in a finalizer of earlier tests' garbage
    sys.setprofile(profile)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    assert not 0 <= step < next(steps), "the interrupt was lost"
    return False


def assert_all_or_nothing(call, observe):
    """`observe` returns a tuple of things that each call changes."""
    call()
    outcomes = set()
    for step in itertools.count(-2):  # two whole calls from this very line fill all caches
        before = observe()
        if not is_interrupted(call, step):
            if step < 0:
                continue
            break
        assert torch.is_grad_enabled() and torch._C._is_torch_function_enabled(), step
        changed = [old != new for old, new in zip(before, observe(), strict=True)]
        assert all(changed) or not any(changed), (step, changed)
        outcomes.add(changed[0])
    assert outcomes == {False, True}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def state_of(generator):
    return generator.get_state().numpy().tobytes()


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(4, 3))
        self.register_buffer("calls", torch.zeros(1))
        self.generator = torch.Generator()

    def forward(self, total, notes):
        self.calls += 1
        self.cache[1] = self.calls.expand(3)
        total += 1 + torch.rand(2) + torch.rand(2, generator=self.generator)
        notes["last"] = total * 2


def test_a_program_changes_its_arguments_state_containers_and_generators_together(device):
    model, total, notes = Stateful(), torch.zeros(2), {"last": torch.zeros(2)}
    program = explorer.trace(model, total, notes).compile(device)
    assert program.plan.donated

    def observe():
        state = (x.to_host().tolist() for x in program.state)
        generators = map(state_of, (torch.default_generator, model.generator))
        return total.tolist(), notes["last"].tolist(), *state, *generators

    assert_all_or_nothing(lambda: program(total, notes), observe)


def fill(cache, count):
    count += 1
    cache[1] = count.expand(3)
    return cache.sum()


@pytest.mark.parametrize("way", ["trace", "torch.compile"])
def test_a_write_in_place_comes_with_the_other_writes(way, device):
    tensors = torch.zeros(4, 3), torch.zeros(1)
    if way == "trace":
        function = explorer.trace(fill, *tensors).compile(device)
    else:
        function = torch.compile(fill, backend="explorer", options={"device": device})
    assert_all_or_nothing(lambda: function(*tensors), lambda: [x.tolist() for x in tensors])


def test_a_step_of_the_lazy_device_is_neither_lost_nor_repeated(lazy_cpu):
    cache, count = torch.zeros(4, 3).to("lazy"), torch.zeros(1).to("lazy")
    for calls, step in enumerate(itertools.count(0, 7), 1):
        fill(cache, count)
        was_interrupted = is_interrupted(lazy.mark_step, step)
        lazy.mark_step()
        assert cache.cpu()[1].tolist() == [calls] * 3 and count.item() == calls
        if not was_interrupted:
            break
    assert calls > 20


def test_an_interrupt_as_a_lazy_op_is_recorded_leaves_the_device_usable(lazy_cpu):
    cache = torch.zeros(4, 3).to("lazy")
    row = cache[1]

    def observe():
        assert not lazy.backend._recorder.lock._is_owned()
        return cache.cpu().tolist(), row.cpu().tolist()

    assert_all_or_nothing(lambda: cache.add_(1), observe)


def test_a_python_op_of_an_interrupted_lazy_step_is_not_called_again(lazy_cpu):
    calls = []

    @explorer.python_op(returns=lambda x: x)
    def noted(x):
        calls.append(len(calls))
        if calls == [0, 1]:
            signal.raise_signal(signal.SIGINT)
        return x + 1

    y = noted(noted(torch.zeros(1).to("lazy")))
    with pytest.raises(KeyboardInterrupt):
        lazy.mark_step()
    assert y.item() == 2 and len(calls) == 3  # only the one that was cut short


def interrupt_the_wait(program, *args):
    """Interrupts the program as its run starts. Returns whether the call ended before the run."""
    module = program.executable.modules[program.plan.compiled[0]]
    module.calls._quick, has_arrived, was_busy = None, threading.Event(), []

    def interrupt_then_run(*arguments, run=module._invoke):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        was_busy.append(has_arrived.wait(0.5))
        return run(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, "_invoke", interrupt_then_run)
        program(*args)
    has_arrived.set()
    for thread in threading.enumerate():
        if thread.name == "explorer run":
            thread.join()
    return was_busy == [True]


def test_an_interrupt_waits_for_a_run_that_writes_in_place():
    cache, count = torch.zeros(4, 3), torch.zeros(1)
    program = explorer.trace(fill, cache, count).compile("cpu")
    assert not interrupt_the_wait(program, cache, count)
    assert cache.sum() == 3 and count == 1


def test_a_loop_that_may_never_end_is_left_to_write_into_a_copy():
    def loop(cache, x):
        (x,) = torch.while_loop(lambda x: x.sum() < 9, lambda x: (x + 1,), (x,))
        cache[1] = x

    cache, x = torch.zeros(4, 3), torch.zeros(3)
    program = explorer.trace(loop, cache, x).compile("cpu")
    assert program.plan.donated and interrupt_the_wait(program, cache, x) and not cache.any()
    program(cache, x)
    assert cache.sum() == 9
