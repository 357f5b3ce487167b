"""`explorer replay`: runs a call log again, and reports the first call that differs."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

_MATCHES, _DIFFERS = 0, 1


def add_to(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "replay",
        help="run a call log again and compare the results",
        description="Runs the calls that explorer.record_calls or IREE_SAVE_CALLS recorded. The "
        "exit status is 0 if all match, 1 if one differs, and 2 if they cannot be run.",
    )
    parser.add_argument("folder", type=Path, help="the folder that holds the log")
    parser.add_argument("--device", help="where to run them (default: where they were recorded)")
    for name, kind in (("--rtol", "relative"), ("--atol", "absolute")):
        parser.add_argument(
            name, type=tolerance, help=f"{kind} tolerance for floats (default: by dtype)"
        )
    parser.set_defaults(run=run)


def tolerance(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError(text)
    return float(text)


def run(options: argparse.Namespace) -> int:
    from explorer.runtime.replay import replay  # imports torch, which --help should not wait for

    report = replay(options.folder, options.device, options.rtol, options.atol)
    for note in report.notes:
        print(note)
    calls = f"{report.matched} call{'' if report.matched == 1 else 's'}"
    if report.difference:
        print(f"{report.difference}\n{calls} matched before it.")
        return _DIFFERS
    if report.matched:
        print(
            f"{calls} matched on {', '.join(sorted(report.devices))}; the largest difference is "
            f"{report.largest_difference:.2g}."
        )
    else:
        print("The log holds no finished call.")
    return _MATCHES
