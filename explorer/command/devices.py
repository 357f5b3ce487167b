"""`explorer devices`: lists what a program can be compiled for."""

from __future__ import annotations

import argparse
from typing import Any

import explorer


def add_to(subparsers: Any) -> None:
    subparsers.add_parser("devices", help="list the devices here").set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    found = explorer.devices()
    width = max(len(device.name) for device in found)
    for device in found:
        print(f"{device.name:{width}}  {device.description}")
    return 0
