"""Runs a long sweep in forked workers, under caps on memory and time, so that it can be resumed.

    sweeping.add_arguments(parser)
    for case, result in sweeping.run(check, ["cpu 1", "cpu 2"], parser.parse_args()):
        ...

A case is a string. Its result is what `check(case)` returns, as JSON gives it back, or a `Stopped`.
Neither devices nor OpenMP survive a fork, so the caller opens no device and uses one thread.
"""

import contextlib
import hashlib
import importlib.metadata
import json
import multiprocessing
import multiprocessing.connection
import os
import sqlite3
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).parent.parent
_PACKAGES = ("torch", "iree-base-compiler", "iree-base-runtime")
_SETTINGS = ("EXPLORER_", "LP_", "VK_", "IREE_")
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Stopped:
    """A case with no result. It is tried again when the sweep is resumed."""

    cause: str  # crash, timeout or memory
    details: str


def add_arguments(parser):
    add = parser.add_argument
    add("--jobs", type=int, default=os.cpu_count(), help="how many cases run at once")
    add("--threads", type=int, default=3, help="PyTorch's and IREE's threads in each job")
    add("--megabytes", type=int, default=3000, help="for a job, with the compilers that it starts")
    add("--seconds", type=float, default=300, help="for a case")
    add("--journal", type=Path, default=ROOT / "build/sweeps.sqlite", help="keeps the results")
    add("--again", action="store_true", help="run the cases that the journal has, too")


def run(check, cases, options):
    """Yields each case and its result: first those in the journal, then the rest as they end."""
    with contextlib.closing(_Journal(options.journal, _fingerprint(check, options))) as journal:
        known = {} if options.again else journal.read()
        waiting = [case for case in cases if case not in known]
        if len(waiting) < len(cases):
            print(f"{len(cases) - len(waiting)} results are from {options.journal}", flush=True)
        yield from ((case, known[case]) for case in cases if case in known)
        for case, result in _in_workers(check, waiting, options):
            if not isinstance(result, Stopped):
                journal.write(case, result)
            yield case, result


def _fingerprint(check, options):
    """Of all that a result depends on: the product, the check's own code, and the settings."""
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.values())
    files = {Path(file).resolve() for file in loaded if file}
    files = {file for file in files if file.is_relative_to(ROOT.resolve() / "tests")}
    files.update(ROOT.glob("explorer/**/*.py"), ROOT.glob("kernels/*.mlir"))
    settings = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(_SETTINGS) and "CACHE" not in name
    }
    versions = [importlib.metadata.version(package) for package in _PACKAGES]
    name = getattr(check, "__qualname__", None) or repr(check)
    digest = hashlib.sha256(repr((name, options.threads, settings, versions)).encode())
    for file in sorted(files):
        digest.update(file.read_bytes())
    return digest.hexdigest()


class _Journal:
    """Each result is a transaction, so a kill leaves all of it or none."""

    def __init__(self, path, fingerprint):
        path.parent.mkdir(parents=True, exist_ok=True)
        self.database, self.fingerprint = sqlite3.connect(path, timeout=60), fingerprint
        self.database.execute(
            "create table if not exists results (code, name, result, primary key (code, name))"
        )

    def read(self):
        query = "select name, result from results where code = ?"
        rows = self.database.execute(query, [self.fingerprint])
        return {case: json.loads(result) for case, result in rows}

    def write(self, case, result):
        with self.database:
            row = self.fingerprint, case, json.dumps(result)
            self.database.execute("replace into results values (?, ?, ?)", row)

    def close(self):
        self.database.close()


def _in_workers(check, cases, options):
    waiting, busy, idle, peaks = cases[::-1], [], [], {}
    try:
        while waiting or busy:
            while waiting and len(busy) < options.jobs:
                busy.append(idle.pop() if idle else _Worker(check, options))
                busy[-1].begin(waiting.pop())
            multiprocessing.connection.wait([worker.pipe for worker in busy], _POLL_SECONDS)
            for worker in list(busy):
                if ended := worker.poll():
                    busy.remove(worker)
                    peaks[worker.case] = worker.peak
                    # What earlier cases left behind must not use up the next one's cap.
                    if isinstance(ended[0], Stopped) or worker.megabytes() > options.megabytes / 3:
                        worker.kill()
                    else:
                        idle.append(worker)
                    yield worker.case, ended[0]
    finally:
        for worker in busy + idle:
            worker.kill()
    if largest := sorted(peaks, key=peaks.get, reverse=True)[:3]:
        print("Most memory:", ", ".join(f"{peaks[c]:.0f} MB for {c}" for c in largest), flush=True)


class _Worker:
    def __init__(self, check, options):
        self.options = options
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(theirs, check, options.threads)
        )
        self.process.start()
        theirs.close()

    def begin(self, case):
        self.case, self.peak, self.deadline = case, 0, time.monotonic() + self.options.seconds
        with contextlib.suppress(OSError):  # `poll` tells of a worker that has died
            self.pipe.send(case)

    def poll(self):
        """A list that holds the result, once there is one."""
        if self.pipe.poll():
            with contextlib.suppress(EOFError, OSError):
                return [json.loads(self.pipe.recv())]
            self.process.join(1)
        if self.process.exitcode is not None:
            return [Stopped("crash", f"the worker ended with status {self.process.exitcode}")]
        self.peak = max(self.peak, self.megabytes())
        if self.peak > self.options.megabytes:
            return [Stopped("memory", f"over {self.options.megabytes} MB: {self._largest()}")]
        if time.monotonic() > self.deadline:
            return [Stopped("timeout", f"over {self.options.seconds:g} s")]
        return []

    def megabytes(self):
        return sum(megabytes for megabytes, _ in self._usage())

    def kill(self):
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.join()
        self.pipe.close()

    def _largest(self):
        megabytes, name = max(self._usage(), default=(0, "nothing"))
        return f"{name} has {megabytes:.0f} MB"

    def _usage(self):
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                yield process.memory_info().rss / 2**20, process.name()

    def _family(self):
        """Compilers run in sessions of their own, so a process group would miss them."""
        if self.process.exitcode is None:
            with contextlib.suppress(psutil.Error):
                worker = psutil.Process(self.process.pid)
                return [worker, *worker.children(recursive=True)]
        return []


def _end_with_parent():
    """No cap holds once the sweep itself has been killed."""
    multiprocessing.parent_process().join()
    os._exit(1)


def _serve(pipe, check, threads):
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            pipe.send(json.dumps(check(pipe.recv())))
