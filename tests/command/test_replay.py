"""Call logs, from recording to `explorer replay`."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import fixture_model
import pytest
import torch
from vmfb_sources import ARITHMETIC, COUNTER, compiled

import explorer
from explorer import ExplorerError
from explorer.command import main

FIRST_VERSION = Path(fixture_model.__file__).parent / "fixtures" / "version_1" / "calls"


@pytest.fixture
def replay(capsys):
    def run(folder, *options):
        return main(["replay", str(folder), *options]), "".join(capsys.readouterr())

    return run


@pytest.fixture
def log(tmp_path):
    """The first version's log file, in a folder of the test's own."""
    return shutil.copytree(FIRST_VERSION, tmp_path / "calls") / "calls-0001.jsonl"


def events(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def rewrite(path, changed):
    path.write_text("".join(json.dumps(event) + "\n" for event in changed))


def test_a_training_run_on_the_cpu_replays_on_vulkan(tmp_path, lazy_cpu, replay):
    with explorer.record_calls(tmp_path):
        fixture_model.train(steps=3)
    fixture_model.train(steps=1)
    assert replay(tmp_path) == (0, "3 calls matched on cpu; the largest difference is 0.\n")
    status, output = replay(tmp_path, "--device", "vulkan")
    assert status == 0 and output.startswith("3 calls matched on vulkan")


@pytest.mark.parametrize("options", [(), ("--device", "cpu")])
def test_a_first_version_log_still_replays(replay, options):
    status, output = replay(FIRST_VERSION, *options)
    assert status == 0 and output.startswith("2 calls matched")


def test_the_first_call_that_differs_is_reported(log, replay):
    logged = events(log)
    first, second = (event for event in logged if event.get("event") == "return")
    second["results"] = first["results"]
    rewrite(log, logged)
    status, output = replay(log.parent)
    assert status == 1
    assert output.startswith("Call 2 of calls-0001.jsonl (module.graph, in module 1) differs")
    assert "elements; the first, at [0" in output and output.endswith("1 call matched before it.\n")
    assert replay(log.parent, "--atol", "100")[0] == 0


def test_a_log_cut_anywhere_replays_up_to_the_cut(log, replay):
    text = log.read_bytes()
    for cut in [*range(0, len(text), 97), len(text) - 1]:
        log.write_bytes(text[:cut])
        finished = sum(b'"return"' in line for line in text[:cut].split(b"\n")[:-1])
        status, output = replay(log.parent)
        assert status == 0 and ("1 call matched" if finished else "no finished call") in output
    assert "cut short" in output and "Call 2" in output


def test_a_process_that_is_killed_leaves_a_log(tmp_path, replay, monkeypatch):
    script = """
import os, signal, torch, explorer
program = explorer.trace(torch.neg, torch.ones(2)).compile("vmvx")
program(torch.ones(2)), program(torch.zeros(2))
os.kill(os.getpid(), signal.SIGKILL)
"""
    monkeypatch.setenv("IREE_SAVE_CALLS", str(tmp_path))
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert replay(tmp_path)[1].startswith("2 calls matched on vmvx")
    assert sorted(os.listdir(tmp_path)) == ["calls-0001.jsonl", "data"]


def test_shared_contexts_scalars_and_failures_replay(tmp_path, replay):
    arithmetic = explorer.load_vmfb(compiled(ARITHMETIC), "vmvx")
    program = explorer.trace(torch.neg, torch.ones(2)).compile("vmvx")
    untyped = explorer.load_vmfb(program.plan.compiled[0].binary.code, "vmvx")
    with explorer.record_calls(tmp_path):
        counter = explorer.load_vmfb(compiled(COUNTER), context=arithmetic)
        counter.double([float("nan")]), counter.double([2.0])
        arithmetic.name(1, float("inf"), True, 2**60, 3)
        arithmetic.exotic([1j], [7], [0.5], 1.0)
        with pytest.raises(ExplorerError):
            untyped.graph(torch.ones(3))
    assert replay(tmp_path) == (0, "5 calls matched on vmvx; the largest difference is 0.\n")
    status, output = replay(tmp_path, "--device", "vulkan")
    assert status == 2 and "has no MLIR for a module from load_vmfb" in output


def test_threads_and_later_recordings_share_a_folder(tmp_path, replay):
    weight = torch.randn(2)
    programs = [explorer.trace(f, weight).compile("vmvx") for f in (torch.neg, torch.abs)]
    for _ in range(2):
        with explorer.record_calls(tmp_path):
            threads = [threading.Thread(target=p, args=[weight]) for p in programs * 4]
            for step in ("start", "join"):
                for thread in threads:
                    getattr(thread, step)()
    assert replay(tmp_path)[1].startswith("16 calls matched")
    assert len(list(tmp_path.glob("data/*.safetensors"))) == 3


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda log: rewrite(log, [events(log)[0] | {"version": 2}]), "version 2, which is newer"),
        (lambda log: log.write_text(log.read_text().replace('"call"', "call")), "Line 3 of"),
        (lambda log: next(log.parent.glob("data/*.vmfb")).write_bytes(b"PK"), "truncated"),
        (lambda log: log.unlink(), "holds no call log"),
    ],
)
def test_a_damaged_log_is_refused(log, replay, damage, message):
    damage(log)
    status, output = replay(log.parent)
    assert status == 2 and message in output


def test_a_folder_that_cannot_be_written_never_costs_a_result(tmp_path):
    program = explorer.trace(torch.neg, torch.ones(2)).compile("vmvx")
    (tmp_path / "file").touch()
    with pytest.raises(ExplorerError, match="cannot be recorded"):
        explorer.record_calls(tmp_path / "file").__enter__()
    with explorer.record_calls(tmp_path / "calls") as folder:
        shutil.rmtree(folder)
        with pytest.warns(UserWarning, match="ends here"):
            assert program(torch.ones(2)).tolist() == [-1, -1]
