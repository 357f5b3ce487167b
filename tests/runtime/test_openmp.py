import os
import subprocess
import sys

import pytest

AFTER_A_FIRST_CALL = """
import os, pathlib, time, torch, explorer

torch.set_num_threads(2)
threads = lambda: set(pathlib.Path("/proc/self/task").iterdir())
large, before = torch.empty(2**20), threads()
large.zero_()
(worker,) = threads() - before

def spins():
    # Of several looks, since a thread takes a moment to fall asleep.
    states = [time.sleep(0.01) or (worker / "stat").read_text().rpartition(") ")[2] for _ in "abc"]
    return all(state[0] == "R" for state in states)

print(any(large.zero_() is large and spins() for _ in range(20)))
program = explorer.trace(torch.neg, torch.ones(1)).compile("cpu")
large.zero_()
program(torch.ones(1))
print(spins(), any(large.zero_() is large and spins() for _ in range(20)))
"""


@pytest.mark.parametrize(
    ("setting", "is_left_spinning"), [({}, False), ({"KMP_BLOCKTIME": "60000"}, True)]
)
def test_a_call_rests_eagers_threads_until_its_next_op(setting, is_left_spinning):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "KMP_"))}
    command = [sys.executable, "-c", AFTER_A_FIRST_CALL]
    printed = subprocess.check_output(command, env=environment | setting, text=True)
    spins_by_itself, *after_the_call = (word == "True" for word in printed.split())
    # GNU's OpenMP never spins for long, so there is nothing to rest.
    assert after_the_call == ([is_left_spinning, True] if spins_by_itself else [False, False])
