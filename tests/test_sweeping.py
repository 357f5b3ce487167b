"""The runner of `make conformance` and `make fuzz`."""

import argparse
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import sweeping
from processes import assert_all_gone

HOARD = "import time; [(bytearray(b'x') * 2**25, time.sleep(0.02)) for _ in range(100)]"


def check(case):
    if case == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if case == "timeout":
        time.sleep(600)
    if case.startswith("memory"):
        child = subprocess.Popen([sys.executable, "-c", HOARD], start_new_session=True)
        with open(case.removeprefix("memory "), "w") as file:
            file.write(str(child.pid))
        child.wait()
    return [case, os.getpid()]


@pytest.fixture
def options(tmp_path):
    parser = argparse.ArgumentParser()
    sweeping.add_arguments(parser)
    return parser.parse_args(["--jobs=1", "--threads=1", f"--journal={tmp_path}/journal"])


def test_a_sweep_goes_on_after_a_crash_and_a_hang(options):
    options.seconds, options.megabytes = 2, 10**6
    results = dict(sweeping.run(check, ["crash", "timeout", "last"], options))
    assert (results["crash"].cause, results["timeout"].cause) == ("crash", "timeout")
    assert results["last"][0] == "last"


def test_the_memory_cap_covers_a_child_in_a_session_of_its_own(options, tmp_path):
    options.megabytes = psutil.Process().memory_info().rss // 2**20 + 100
    ((_, result),) = sweeping.run(check, [f"memory {tmp_path}/pid"], options)
    assert result.cause == "memory"
    assert_all_gone(tmp_path / "pid")


def test_a_sweep_resumes_with_the_results_of_the_same_code_only(options, tmp_path, monkeypatch):
    monkeypatch.setattr(sweeping, "ROOT", tmp_path)
    (tmp_path / "explorer").mkdir()
    (tmp_path / "explorer/rule.py").write_text("old")
    interrupted = sweeping.run(check, ["a", "b"], options)
    _, first = next(interrupted)
    interrupted.close()
    resumed = dict(sweeping.run(check, ["a", "b"], options))
    assert resumed["a"] == first and resumed["b"][1] != first[1]
    (tmp_path / "explorer/rule.py").write_text("new")
    assert dict(sweeping.run(check, ["a"], options))["a"] != first
