"""`explorer ir`: prints a model's MLIR, as recorded or at a stage of the compiler."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from explorer.command.subjects import add_subject, load
from explorer.files import write_atomically


def add_to(subparsers: Any) -> None:
    parser = subparsers.add_parser("ir", help="print a model's MLIR, or any later stage")
    add_subject(parser)
    parser.add_argument("--stage", help="such as aten, linalg, flow or asm (default: as recorded)")
    parser.add_argument("-o", "--output", type=Path, help="a file to write (default: print)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    loaded = load(options)
    subject = loaded.stage(options.stage) if options.stage else loaded.subject
    data = (subject.to_string().rstrip("\n") + "\n").encode()
    if options.output:
        write_atomically(options.output, data)
    else:
        sys.stdout.buffer.write(data)
    return 0
