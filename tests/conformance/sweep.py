"""Runs the whole OpInfo database against eager, and writes the table of ops by tier.

Run it again after an interruption, and it goes on from where it was.
"""

import argparse
import collections
import importlib.metadata
import re
import sys
from pathlib import Path

import sweeping
import torch
from conformance import awkward, opinfo
from oracle import watch_inputs

import explorer

OUTSIDE_CORE = re.compile(r"(linalg|fft|special|sparse)\.")
FAULTS = ("error", "timeout", "memory", "wrong", "crash")
OUTCOMES = ("compiled", "fallback", "refused", "skipped", *FAULTS)
LABELS = (*opinfo.DTYPES, *opinfo.RESIZED)


def check(case):
    device, name = case.split()
    return opinfo.check(name, device)


def table(results, threads):
    versions = {name: importlib.metadata.version(name) for name in ("torch", "iree-base-compiler")}
    lines = [
        "# Conformance",
        "",
        f"`make conformance` writes this page. It runs every entry of the OpInfo database of torch "
        f"{versions['torch']} through IREE {versions['iree-base-compiler']}, on "
        f"{opinfo.SAMPLES_PER_OP} seeded samples for each dtype and {threads} threads, and "
        f"compares with eager: floats to {opinfo.TOLERANCE:g}, absolute plus relative, and all "
        "else exactly.",
        "",
        "One more float32 sample is stretched to an odd size, from 1 to "
        f"{awkward.LONG:,}. It is traced at that size (*awkward*), or at its old size marked "
        "*dynamic*. Its absolute tolerance grows with the median size of its results.",
        "",
        "The sweep keeps its results in `build/sweeps.sqlite`, and resumes from those that the "
        "same code gave. An op is stopped if it needs more than `--megabytes`, compilers "
        "included, or `--seconds`. Pass options as in `make conformance SWEEP_FLAGS=--jobs=1`.",
        "",
        "An entry is *compiled* if the host did no work on its inputs' values in any sample. It is "
        "a *fallback* if the result is right but the host computed, read or drew from a value. "
        "It is *refused* if it meets one of the [limits](limits.md#what-is-refused) or a guard on "
        "its dynamic size, and *skipped* if eager refuses every sample. "
        "*Core* leaves out `linalg`, `fft`, `special` and `sparse`.",
        "",
        f"| Device | Ops | Total | {' | '.join(OUTCOMES).title()} | Share compiled |",
        "|---|---|" + "--:|" * (len(OUTCOMES) + 2),
    ]
    for device, ops in results.items():
        core = {name: found for name, found in ops.items() if not OUTSIDE_CORE.match(name)}
        rows = [("float32, core", "float32", core), *((d, d, ops) for d in LABELS)]
        for title, dtype, chosen in rows:
            counts = collections.Counter(
                found[dtype][0] for found in chosen.values() if dtype in found
            )
            cells = " | ".join(str(counts[outcome]) for outcome in OUTCOMES)
            share = counts["compiled"] / max(1, counts.total())
            lines.append(f"| {device} | {title} | {counts.total()} | {cells} | {share:.1%} |")
    for device, ops in results.items():
        lines += [
            "",
            f"## Ops by tier on {device}",
            "",
            "| Samples | Tier | Ops |",
            "|---|---|---|",
        ]
        for dtype in LABELS:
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
    parser.add_argument("--table", type=Path, help="the Markdown page to write")
    sweeping.add_arguments(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)
    watch_inputs()
    explorer.trace(torch.sin, torch.ones(1))  # imports, once for all the forks
    importlib.import_module("explorer.api.program")
    results = {device: {} for device in options.device or ("cpu", "vulkan")}
    names = [name for name in opinfo.ENTRIES if re.search(options.only, name)]
    cases = [f"{device} {name}" for device in results for name in names]
    counts = collections.Counter()
    for case, outcomes in sweeping.run(check, cases, options):
        device, name = case.split()
        if isinstance(outcomes, sweeping.Stopped):
            outcomes = dict.fromkeys(opinfo.labels_of(name), (outcomes.cause, outcomes.details))
        results[device][name] = outcomes
        for label, (outcome, details) in outcomes.items():
            counts[outcome] += 1
            if outcome != "compiled":
                print(f"{case} {label}: {outcome}: {details}", flush=True)
    if options.table:
        old = options.table.read_text("utf-8") if options.table.exists() else ""
        kept = "".join(old.partition("\n## ONNX")[1:])  # which onnx_nodes.py writes
        options.table.write_text(table(results, options.threads) + kept, "utf-8")
    print(dict(counts))
    return any(counts[outcome] for outcome in FAULTS)


if __name__ == "__main__":
    sys.exit(main())
