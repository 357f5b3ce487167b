"""Uses explorer on two threads, forks, and prints what each use does in the child."""

import faulthandler
import json
import os
import sys
import threading

import torch
from vmfb_sources import compiled

import explorer
from explorer import lazy
from explorer.compiler import compilation
from explorer.lazy import backend
from explorer.recording.shapes import inference
from explorer.runtime import devices

STUCK_SECONDS = 120
TICKS = """
module @ticks {
  util.global private mutable @count = 0 : i32
  func.func @tick() -> i32 {
    %one = arith.constant 1 : i32
    %old = util.global.load @count : i32
    %new = arith.addi %old, %one : i32
    util.global.store %new, @count : i32
    return %new : i32
  }
}
"""


def outcome(use):
    """The child leaves as a script does, so that what it inherited is also closed."""
    ours, theirs = os.pipe()
    if child := os.fork():
        os.close(theirs)
        with open(ours) as said:
            return said.read() if os.waitpid(child, 0)[1] == 0 else "stuck or crashed"
    faulthandler.dump_traceback_later(STUCK_SECONDS, exit=True)
    torch.set_num_threads(1)  # as a DataLoader does, or eager itself may hang
    try:
        said = "right" if use() else "wrong"
    except explorer.ExplorerError as error:
        said = str(error)
    os.write(theirs, said.encode())
    sys.exit()


def while_held(locks, use):
    held, done = threading.Event(), threading.Event()

    def hold():
        for lock in locks:
            lock.acquire()
        held.set()
        done.wait()
        for lock in locks:
            lock.release()

    (holder := threading.Thread(target=hold, daemon=True)).start()
    held.wait()
    said = outcome(use)
    done.set()
    holder.join()
    return said


torch.set_num_threads(2)
x, found = torch.randn(300, 64), {}
model = torch.nn.Linear(64, 128).requires_grad_(False)


def is_right(program):
    return torch.allclose(program(x), model(x), atol=1e-4)


programs = {}
for device in ("cpu", "vulkan", "vmvx", "mlir-jit"):
    program = programs[device] = explorer.trace(model, x).compile(device)
    program(x)
    found[device] = outcome(lambda program=program: is_right(program))
    found[f"{device} in the parent"] = "right" if is_right(program) else "wrong"

context = next(iter(programs["cpu"].executable.modules.values())).context
found["compile, with locks held"] = while_held(
    [context.lock, context.busy, compilation._lock, devices._lock, inference._lock],
    lambda: (
        is_right(programs["cpu"])
        and torch.equal(explorer.trace(torch.neg, x).compile("vulkan")(x), -x)
    ),
)

norm = explorer.trace(torch.nn.BatchNorm1d(64), x).compile("cpu")
norm(x)
found["state"] = outcome(lambda: norm(x).mean().abs() < 1e-4)
found["state in use"] = while_held([norm._lock], lambda: norm(x))

ticks = explorer.load_vmfb(compiled(TICKS, "cpu"), "cpu")
ticks.tick()
found["module with state"] = outcome(lambda: ticks.tick() == 2)

for device in ("cpu", "vulkan"):
    lazy.initialize(device)
    y = x.to("lazy") + 1
    lazy.mark_step()
    found[f"lazy result on {device}"] = outcome(lambda y=y: torch.equal((-y).cpu(), -(x + 1)))
found["lazy"] = outcome(lambda: torch.equal((-x.to("lazy")).cpu(), -x))
found["lazy in use"] = while_held([backend._recorder.lock], lambda: (-x.to("lazy")).cpu())
print(json.dumps(found))
