"""Times a module's kernels with IREE's own tools, since its Python bindings have no profiler."""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import iree.runtime
import torch

from explorer.compiler import process
from explorer.lowering import syntax
from explorer.runtime import openmp
from explorer.runtime.children.module import Argument, as_device_errors
from explorer.runtime.devices import Device
from explorer.runtime.drivers import subnormals


class KernelEvent(NamedTuple):
    kernel: str
    start: float  # in seconds, by the device's clock
    seconds: float

    @property
    def end(self) -> float:
        return self.start + self.seconds


def kernel_events(
    vmfb: bytes, device: Device, name: str, arguments: Sequence[Argument], calls: int
) -> list[KernelEvent]:
    """Returns each launch of a kernel in `calls` calls, in submission order."""
    mode = "host-execution" if device.shares_memory else "dispatch-events"
    openmp.rest_idle_threads()
    with tempfile.TemporaryDirectory(prefix="explorer-") as folder:
        capture = str(Path(folder, "capture"))
        options = [
            f"--device_profiling_mode={mode},executable-metadata",
            f"--device_profiling_output={capture}",
            f"--benchmark_min_time={calls}x",
        ]
        report = [_tool("iree-profile"), "dispatch", "--format=jsonl", "--dispatch_events", capture]
        with as_device_errors(device):
            benchmark = _benchmark_command(vmfb, device, name, arguments, folder)
            process.output_of([*benchmark, *options])
            records = map(json.loads, process.output_of(report).splitlines())
    events = [x for x in records if x["type"].endswith("dispatch_event") and "duration_ns" in x]
    events.sort(key=lambda x: (x["submission_id"], x.get("command_index") or 0, x["event_id"]))
    # A GPU counts ticks of its own length, and the CPU nanoseconds.
    ticks = sum(x.get("duration_ticks", 0) for x in events)
    tick = sum(x["duration_ns"] for x in events) / ticks if ticks else 1
    starts = [x.get("start_host_time_ns") or x["start_tick"] for x in events]
    return [
        KernelEvent(event["key"], (start - starts[0]) * tick / 1e9, event["duration_ns"] / 1e9)
        for event, start in zip(events, starts, strict=True)
    ]


def _benchmark_command(
    vmfb: bytes, device: Device, name: str, arguments: Sequence[Argument], folder: str
) -> list[str]:
    module = Path(folder, "module.vmfb")
    module.write_bytes(vmfb)
    command = [_tool("iree-benchmark-module"), f"--module={module}", f"--function={name}"]
    command.append(f"--device={device.uri}")
    if device.shares_memory:
        command.append("--device_allocator=caching")  # as our sessions have
    if device.uri == "local-task":
        command.append(f"--task_topology_group_count={torch.get_num_threads()}")  # as we run it
        (first := Path(folder, "subnormals.vmfb")).write_bytes(subnormals.module())
        command.insert(1, f"--module={first}")
    # The tools do not look in a conda environment for Vulkan's loader.
    if device.target.gpu and any(Path(sys.prefix, "lib").glob("libvulkan.*")):
        command.append(f"--vulkan_libvulkan_search_path={Path(sys.prefix, 'lib')}")
    for index, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            path = Path(folder, f"input{index}.bin")
            argument.reshape(-1).view(torch.uint8).numpy().tofile(path)
            type = "x".join([*map(str, argument.shape), syntax.signless(argument.dtype)])
            command.append(f"--input={type}=@{path}")
        else:
            command.append(f"--input={argument!r}")
    return command


def _tool(name: str) -> str:
    return str(Path(iree.runtime.__file__).parent.parent / "_runtime_libs" / name)
