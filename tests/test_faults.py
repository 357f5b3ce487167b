"""After an interrupt, a dead compiler or a runaway loop, the next cell works."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from oracle import assert_close, assert_like_eager
from processes import assert_all_gone

import explorer
from explorer import lazy
from explorer.compiler import listing
from explorer.errors import CompileError, FallbackWarning


def interrupt_when(condition):
    def watch():
        while not condition():
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


def hang_once(compiler, folder):
    """The first compile starts a child of its own, as for a linker, and waits for ever."""
    pids = folder / "pids"
    hang = f"sleep 600 & echo $$ $! > {pids}.new; mv {pids}.new {pids}; wait"
    compiler(f"[ -e {pids} ] || {{ {hang}; }}")
    return pids


def test_an_interrupted_trace_leaves_the_model_and_pytorch_alone():
    norm, x, started = torch.nn.BatchNorm1d(2), torch.randn(4, 2), threading.Event()

    def endless(x):
        while True:
            x = norm(x)
            started.set()

    interrupt_when(started.is_set)
    with pytest.raises(KeyboardInterrupt):
        explorer.trace(endless, x)
    assert norm.num_batches_tracked == 0 and type(x + 1) is torch.Tensor
    assert torch.is_grad_enabled()
    assert_like_eager(torch.neg, x)


def test_no_python_runs_as_a_recorded_tensor_dies(lazy_cpu):
    """An interrupt that came then would be lost."""

    def calls_while_dropping(x):
        calls, y = [], x + 1
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        del y
        sys.setprofile(None)
        assert calls == []

    explorer.trace(calls_while_dropping, torch.ones(2))
    calls_while_dropping(torch.ones(2).to("lazy"))


def test_an_interrupted_compile_leaves_no_child_and_loses_no_tensor(compiler, tmp_path, lazy_cpu):
    pids = hang_once(compiler, tmp_path)
    x = torch.arange(19.0).to("lazy").mul_(3)
    interrupt_when(pids.exists)
    with pytest.raises(KeyboardInterrupt):
        lazy.mark_step()
    assert_all_gone(pids)
    lazy.mark_step()
    assert_close(x.cpu(), torch.arange(19.0) * 3)


def test_an_interrupt_ends_the_wait_for_a_run_which_finishes_in_the_background(device):
    x = torch.randn(4)
    program = explorer.trace(torch.neg, x).compile(device)
    context = program.executable.modules[program.plan.compiled[0]].context
    program.executable.modules[program.plan.compiled[0]].calls._quick = None

    def runs():
        return [thread for thread in threading.enumerate() if thread.name == "explorer run"]

    with context.busy:  # as a long run would hold the device
        interrupt_when(runs)
        with pytest.raises(KeyboardInterrupt):
            program(x)
        assert runs()
    assert_close(program(x), -x)


def test_an_interrupt_inside_a_walk_of_the_ir_stays_an_interrupt():
    def interrupt_a_visit(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == "children.<locals>.visit":
            raise KeyboardInterrupt

    module = listing.IREE.parse("func.func @f() { return }").operation
    sys.setprofile(interrupt_a_visit)
    try:
        with pytest.raises(KeyboardInterrupt):
            listing.children(module)
    finally:
        sys.setprofile(None)
    assert [each.name for each in listing.children(module)] == ["func.func"]


def test_a_hung_compiler_runs_out_of_time(compiler, tmp_path, monkeypatch):
    pids, x = hang_once(compiler, tmp_path), torch.randn(23)
    monkeypatch.setenv("EXPLORER_COMPILE_SECONDS", "2")
    with pytest.raises(CompileError, match=r"(?s)raise EXPLORER_COMPILE_SECONDS.*x.neg\(\)"):
        explorer.trace(lambda x: x.neg(), x).compile()
    assert_all_gone(pids)
    monkeypatch.delenv("EXPLORER_COMPILE_SECONDS")
    assert_like_eager(torch.neg, x)


KILLED_WHILE_BUSY = """
import os, sys, threading, time, torch, explorer
from explorer.compiler.iree import driver
from explorer.drawing.layout.graphviz import Graphviz
from explorer.processes import Worker

driver.command = lambda job: sys.argv[1:]
threading.Thread(target=Worker(os.__file__).call, args=["system", "sleep 600"]).start()
threading.Thread(target=explorer.trace(torch.neg, torch.ones(41)).compile).start()
with Graphviz():
    input()
    if not os.fork():  # as a DataLoader's worker, which outlives it
        print(os.getpid(), flush=True)
        os._exit(len(sys.stdin.read()))
    time.sleep(600)
"""


def test_no_child_outlives_a_killed_process(compiler, tmp_path):
    pids = hang_once(compiler, tmp_path)
    command = [sys.executable, "-c", KILLED_WHILE_BUSY, str(tmp_path / "iree-compile")]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as parent:
        while not pids.exists():
            assert parent.poll() is None
            time.sleep(0.01)
        parent.stdin.write(b"\n")
        worker = int(parent.stdout.readline())
        children = [x.pid for x in parent.children(recursive=True) if x.pid != worker]
        parent.kill()
        assert set(map(int, pids.read_text().split())) < set(children)
        pids.write_text(" ".join(map(str, children)))
        assert_all_gone(pids)


def test_a_killed_compiler_is_not_held_against_the_op(compiler, tmp_path):
    compiler(f"[ -e {tmp_path}/once ] || {{ touch {tmp_path}/once; kill -KILL $$; }}")
    with pytest.raises(CompileError, match=r"killed \(SIGKILL\)"):
        assert_like_eager(torch.neg, torch.randn(29))
    assert not assert_like_eager(torch.neg, torch.randn(29)).fallbacks


def test_a_compile_does_not_block_other_threads(compiler, tmp_path):
    """This compile ends only once another thread has traced, compiled and run."""
    gate = tmp_path / "gate"
    wait = f"touch {gate}; while [ -e {gate} ]; do sleep .05; done"
    compiler(f'case "$input" in *"[31]"*) {wait};; esac')
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(explorer.trace(torch.neg, torch.ones(31)).compile)
        while not gate.exists() and not waiting.done():
            time.sleep(0.01)
        try:
            assert_like_eager(torch.neg, torch.randn(4))
        finally:
            os.remove(gate)
        assert waiting.result()(torch.ones(31)).sum() == -31


def test_python_goes_on_during_a_run(device):
    """The thread that runs is seen at the very call into IREE, which a held GIL would hide."""
    x = torch.ones(200, 200)
    program = explorer.trace(torch.mm, x, x).compile(device, optimize=False)
    busy, seen = program.executable.modules[program.plan.compiled[0]].context.busy, False
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so a thread gives way only where it lets go of the GIL
    try:
        with ThreadPoolExecutor(1) as pool:
            runs = pool.submit(lambda: [program(x, x) for _ in range(2000) if not seen])
            while not runs.done() and not (seen := busy.locked()):
                time.sleep(0.0001)
    finally:
        sys.setswitchinterval(interval)
    assert seen


def test_threads_trace_and_run_at_once(device):
    def work(seed):
        x = torch.full((4,), float(seed))
        program = explorer.trace(torch.neg, x).compile(device)
        return all(torch.equal(program(x + n), -x - n) for n in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_a_loop_with_no_step_is_warned_once_and_stays_bounded(monkeypatch):
    monkeypatch.setenv("EXPLORER_PENDING_OPS", "100")
    lazy.initialize("cpu")
    try:
        x = torch.zeros(2).to("lazy")
        with pytest.warns(FallbackWarning, match=r"(?s)x.add_\(1\).*mark_step") as caught:
            for _ in range(1010):
                x.add_(1)
        for _ in range(300):
            x * 2  # work that is dropped does not pile up
        assert len(caught) == 1 and lazy.metrics().fallbacks["aten.add.Tensor"] >= 900
        assert "aten.mul.Tensor" not in lazy.metrics().fallbacks
        assert x.tolist() == [1010, 1010]
    finally:
        lazy.shutdown()


def test_a_trace_and_a_file_past_their_limits_are_refused(monkeypatch, tmp_path):
    def endless(x):
        while True:
            x = x + 1

    monkeypatch.setenv("EXPLORER_GRAPH_OPS", "500")
    with pytest.raises(explorer.ExplorerError, match=r"(?s)500 ops.*x \+ 1.*EXPLORER_GRAPH_OPS"):
        explorer.trace(endless, torch.ones(1))
    monkeypatch.setenv("EXPLORER_FILE_MEGABYTES", "1")
    (tmp_path / "large.mlir").write_text(" " * 2**21)
    with pytest.raises(explorer.ExplorerError, match="has 2 MB, and the limit is 1"):
        explorer.open_mlir(tmp_path / "large.mlir")
