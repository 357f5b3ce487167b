"""Whatever cuts a wait short, the child is gone and the caller is told why."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import explorer
from explorer.drawing.layout.graphviz import Graphviz
from explorer.errors import Cancelled
from explorer.processes import ChildFailed, Worker, cancellable, in_thread, run, wait

SERVED = """
import os, time
def echo(x):
    print("not a reply", flush=True)
    return x
def divide(x):
    return 1 / x
def hang():
    time.sleep(600)
def crash():
    os.abort()
"""


@pytest.fixture
def worker(tmp_path):
    (tmp_path / "served.py").write_text(SERVED)
    with Worker(tmp_path / "served.py") as worker:
        yield worker


def test_a_program_gets_more_input_than_a_pipe_holds():
    text = b"x" * 2**22
    assert run(["sh", "-c", "cat; echo note >&2"], text, 60) == (text, "note\n")
    with pytest.raises(ChildFailed, match="no") as caught:
        run(["sh", "-c", "echo no >&2; exit 3"], text, 60)
    assert (caught.value.status, caught.value.crash) == (3, "")
    with pytest.raises(TimeoutError):
        run(["sleep", "600"], text, 0.2)


def test_a_worker_goes_on_after_an_error_and_gives_each_thread_its_own_reply(worker):
    with pytest.raises(RuntimeError, match="division by zero"):
        worker.call("divide", 0)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda x: worker.call("echo", x), range(100))) == list(range(100))


def test_a_crash_fails_each_call_that_waits_and_each_later_one(worker):
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(worker.call, "crash") for _ in range(3)]
    assert [call.exception().status for call in calls] == [-signal.SIGABRT] * 3
    with pytest.raises(ChildFailed, match="SIGABRT"):
        worker.call("echo", 1)


def test_a_call_that_runs_out_of_time_ends_its_worker(worker):
    with pytest.raises(TimeoutError):
        worker.call("hang", timeout=0.2)
    assert not worker.is_alive and not psutil.pid_exists(worker.process.pid)


def test_cancel_stops_a_layout_that_is_under_way(monkeypatch):
    computation, cancel, pids = explorer.trace(torch.neg, torch.ones(1)), threading.Event(), []

    def hang(self, function, arguments):
        os.kill(self.process.pid, signal.SIGSTOP)
        pids.append(self.process.pid)
        cancel.set()
        return Worker._exchange(self, function, arguments)

    monkeypatch.setattr(Graphviz, "_exchange", hang)
    with cancellable(cancel), pytest.raises(Cancelled):
        computation.draw()
    assert not psutil.pid_exists(*pids)


def test_an_interrupt_leaves_no_lock_of_a_thread_or_a_future_held(monkeypatch):
    """It comes just as a condition has been entered, where Python cannot release that."""
    enter, entered = threading.Condition.__enter__, []

    def interrupted(condition):
        enter(condition)
        if threading.get_ident() == threading.main_thread().ident:
            entered.append(condition)
            signal.raise_signal(signal.SIGINT)

    finished = in_thread(int, "test", daemon=True)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Condition, "__enter__", interrupted)
        with pytest.raises(KeyboardInterrupt):
            in_thread(int, "test", daemon=True)
        with pytest.raises(KeyboardInterrupt):
            wait(finished)
    others = [in_thread(x.acquire, "test", daemon=True) for x in set(entered)]
    assert len(others) == 2 and all(x.result(timeout=30) for x in others)
