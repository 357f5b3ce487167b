"""Runs the whole OpInfo database against eager, and writes the table of ops by tier.

Each op runs in a forked process, so that a crash or a hang is counted and the sweep goes on.
"""

import argparse
import collections
import importlib.metadata
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import time
from pathlib import Path

import opinfo
import torch
from oracle import watch_inputs

import explorer

SECONDS_PER_OP = 600
OUTSIDE_CORE = re.compile(r"(linalg|fft|special|sparse)\.")
FAULTS = ("wrong", "crash")
OUTCOMES = ("compiled", "fallback", "error", "skipped", "timeout", *FAULTS)


def _work(pipe, name, device):
    pipe.send(opinfo.check(name, device))


def sweep(names, device, jobs):
    """Yields each op's name and outcomes."""
    waiting, running = list(reversed(names)), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            name, (ours, theirs) = waiting.pop(), multiprocessing.Pipe()
            process = multiprocessing.get_context("fork").Process(
                target=_work, args=(theirs, name, device)
            )
            process.start()
            theirs.close()
            running[ours] = name, process, time.monotonic() + SECONDS_PER_OP
        ready = multiprocessing.connection.wait(running, timeout=1)
        for pipe, (name, process, deadline) in list(running.items()):
            if pipe in ready or time.monotonic() > deadline:
                try:
                    outcomes = pipe.recv() if pipe in ready else _for_every_dtype(name, "timeout")
                except EOFError:
                    outcomes = _for_every_dtype(name, "crash")
                process.kill()
                process.join()
                del running[pipe]
                yield name, outcomes


def _for_every_dtype(name, outcome):
    supported = opinfo.ENTRIES[name].supported_dtypes("cpu")
    return {label: (outcome, "") for label, dtype in opinfo.DTYPES.items() if dtype in supported}


def table(results):
    versions = {name: importlib.metadata.version(name) for name in ("torch", "iree-base-compiler")}
    lines = [
        "# Conformance",
        "",
        f"`make conformance` writes this page. It runs every entry of the OpInfo database of torch "
        f"{versions['torch']} through IREE {versions['iree-base-compiler']}, on "
        f"{opinfo.SAMPLES_PER_OP} seeded samples for each dtype, and compares with eager: "
        f"floats to {opinfo.TOLERANCE:g}, absolute plus relative, and all else exactly.",
        "",
        "An entry is *compiled* if the host did no work on its inputs' values in any sample. It is "
        "a *fallback* if the result is right but the host computed, read or drew from a value. "
        "*Core* leaves out `linalg`, `fft`, `special` and `sparse`.",
        "",
        f"| Device | Ops | Total | {' | '.join(OUTCOMES).title()} | Share compiled |",
        "|---|---|" + "--:|" * (len(OUTCOMES) + 2),
    ]
    for device, ops in results.items():
        core = {name: found for name, found in ops.items() if not OUTSIDE_CORE.match(name)}
        rows = [("float32, core", "float32", core), *((d, d, ops) for d in opinfo.DTYPES)]
        for title, dtype, chosen in rows:
            counts = collections.Counter(
                found[dtype][0] for found in chosen.values() if dtype in found
            )
            cells = " | ".join(str(counts[outcome]) for outcome in OUTCOMES)
            share = counts["compiled"] / max(1, counts.total())
            lines.append(f"| {device} | {title} | {counts.total()} | {cells} | {share:.1%} |")
    for device, ops in results.items():
        lines += ["", f"## Ops by tier on {device}", "", "| Dtype | Tier | Ops |", "|---|---|---|"]
        for dtype in opinfo.DTYPES:
            for outcome in OUTCOMES[1:]:
                names = [
                    n for n, found in sorted(ops.items()) if found.get(dtype, "?")[0] == outcome
                ]
                if names:
                    lines.append(f"| {dtype} | {outcome} | {', '.join(f'`{n}`' for n in names)} |")
        lines += ["", "Every other op is compiled."]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", action="append", help="default: cpu and vulkan")
    parser.add_argument("--only", default="", help="a regular expression for the ops' names")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--table", type=Path, help="the Markdown page to write")
    parser.add_argument("--results", type=Path, help="a JSON file of every outcome, to update")
    options = parser.parse_args()
    torch.set_num_threads(1)
    watch_inputs()
    explorer.trace(torch.sin, torch.ones(1)).to_string()  # imports, once for all the forks
    importlib.import_module("explorer.api.program")
    stored = options.results and options.results.exists()
    results = json.loads(options.results.read_text()) if stored else {}
    names = [name for name in opinfo.ENTRIES if re.search(options.only, name)]
    for device in options.device or ("cpu", "vulkan"):
        for name, outcomes in sweep(names, device, options.jobs):
            results.setdefault(device, {})[name] = outcomes
            for dtype, (outcome, details) in outcomes.items():
                if outcome != "compiled":
                    print(f"{device} {name} {dtype}: {outcome}: {details}", flush=True)
            if options.results:
                options.results.write_text(json.dumps(results))
    if options.table:
        options.table.write_text(table(results))
    found = [
        o[0] for ops in results.values() for outcomes in ops.values() for o in outcomes.values()
    ]
    print(dict(collections.Counter(found)))
    return any(outcome in FAULTS for outcome in found)


if __name__ == "__main__":
    sys.exit(main())
