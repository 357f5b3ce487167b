import collections
import multiprocessing
import os
import random
import resource
import signal
import stat
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from oracle import assert_like_eager

from explorer import lazy
from explorer.compiler import cache, compilation, process
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.toolchain import Job
from explorer.target import find_target


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EXPLORER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def after_a_restart(monkeypatch):
    """Whether the compiler had to run for a program, with nothing in memory."""

    def compiles():
        monkeypatch.setattr(compilation, "_recent", collections.OrderedDict())
        monkeypatch.setattr("explorer.execution.plan_cache._plans", {})
        (segment,) = assert_like_eager(torch.neg, torch.randn(5)).plan.compiled
        return segment.binary.seconds > 0

    return compiles


def test_a_binary_is_found_on_disk_unless_it_is_corrupt(folder, after_a_restart):
    assert [after_a_restart(), after_a_restart()] == [True, False]
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9] + b"different")
    assert [after_a_restart(), after_a_restart()] == [True, False]


def test_a_folder_that_cannot_be_written_is_only_a_miss(folder, after_a_restart):
    folder.write_text("a file is in the way, which stops even root")
    assert after_a_restart()


def test_a_full_disk_leaves_no_entry_behind(folder):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, hard))
    try:
        cache.write("large", bytes(5000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert cache.read("large") is None and not list(folder.iterdir())


def test_no_room_for_the_dumps_does_not_blame_an_op(compiler):
    compiler('case "$*" in *--dump*) echo "error: No space left on device" >&2; exit 1;; esac')
    assert not assert_like_eager(torch.neg, torch.randn(11)).fallbacks


def test_the_key_covers_flags_processor_and_compiler_version(monkeypatch):
    def key(text, target, optimize=True):
        job = Job(MlirModule(text), target, target.flags_for(optimize))
        return compilation.Compilation(job).key

    cpu, vulkan = find_target("cpu"), find_target("vulkan")
    keys = {key(text, cpu, fast) for text in "ab" for fast in (True, False)}
    keys |= {key("a", find_target("vmvx")), key("a", replace(cpu, host="another processor"))}
    keys |= {key("a", vulkan), key("a", replace(vulkan, faults=cpu.faults))}
    monkeypatch.setattr(process, "iree_version", lambda: "another version")
    assert len(keys | {key("a", cpu)}) == 9


def test_it_is_private_and_ignores_what_another_user_put_there(folder, monkeypatch):
    cache.write("key", b"code")
    assert {stat.S_IMODE(x.stat().st_mode) for x in (folder, *folder.iterdir())} == {0o700, 0o600}
    assert cache.read("key") == b"code"
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    assert cache.read("key") is None


def test_the_entries_used_longest_ago_go_when_it_is_full(folder, monkeypatch):
    monkeypatch.setenv("EXPLORER_CACHE_MEGABYTES", "1")
    for age, key in enumerate("abc"):
        cache.write(key, bytes(300_000))
        os.utime(folder / f"{key}.entry", (age, age))
    cache.read("a")
    cache.write("d", bytes(300_000))
    assert [key for key in "abcd" if cache.read(key)] == ["a", "c", "d"]


def _payload(key):
    return key.encode() * 400_000


def _use(seed, hits, faults):
    draw = random.Random(seed)
    while True:
        found = cache.read(key := draw.choice("abcdef"))
        if found is not None:
            (hits if found == _payload(key) else faults).value += 1
        cache.write(key, _payload(key))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_processes_share_it_while_some_are_killed_in_mid_write(folder, monkeypatch):
    monkeypatch.setenv("EXPLORER_CACHE_MEGABYTES", "2")  # so that they evict each other's too
    context = multiprocessing.get_context("fork")
    hits, faults = context.RawValue("i"), context.RawValue("i")

    def start(seed):
        process = context.Process(target=_use, args=(seed, hits, faults), daemon=True)
        process.start()
        return process

    users = collections.deque(map(start, range(8)))
    try:
        for seed in range(8, 24):
            time.sleep(0.05)
            assert users[0].is_alive()
            users.popleft().kill()
            users.append(start(seed))
    finally:
        for user in users:
            user.kill()
            user.join()
    assert hits.value > 0 and faults.value == 0
    assert all(cache.read(key) in (None, _payload(key)) for key in "abcdef")


STUDENT = """
import resource, signal, sys
import torch, explorer
from explorer.compiler import cache

def die_while_writing(key, payload, write=cache.write):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(payload) // 2,) * 2)
    write(key, payload)

number = int(sys.argv[1])
if number % 2:
    cache.write = die_while_writing
for size in (3 + number % 3, 3 + (number + 1) % 3, *[10 + number] * (number % 2)):
    x = torch.randn(size)
    assert torch.equal(explorer.trace(torch.neg, x).compile("cpu", strict=True)(x), -x)
"""


@pytest.mark.long
def test_eight_processes_compile_and_run_while_half_die_in_mid_write(folder, after_a_restart):
    students = [subprocess.Popen([sys.executable, "-c", STUDENT, str(n)]) for n in range(8)]
    assert [student.wait() for student in students] == [0, -signal.SIGXFSZ] * 4
    assert len(list(folder.glob("draft-*"))) == 4
    assert not after_a_restart()


def test_a_repeated_step_builds_no_mlir(lazy_cpu, monkeypatch):
    x = torch.ones(3).to("lazy")
    for step in range(3):
        if step == 1:
            monkeypatch.setattr("explorer.lowering.printer.for_compiler", None)
        x = x * 2
        lazy.mark_step()
    assert x.tolist() == [8, 8, 8]
