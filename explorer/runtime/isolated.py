"""Runs binaries in a child process: to time their kernels, or because a hand edit may crash."""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import iree.runtime
import numpy
import torch

from explorer.compiler import process
from explorer.lowering import syntax
from explorer.runtime import openmp, subnormals
from explorer.runtime.child_module import Argument, ChildModule, failures_of
from explorer.runtime.devices import Device


class IsolatedModule(ChildModule):
    """Each call starts a process, so it takes a fraction of a second however small it is."""

    def _run(self, name: str, arguments: Sequence[Argument]) -> list[torch.Tensor]:
        signature = self.functions[name]
        with tempfile.TemporaryDirectory(prefix="explorer-") as folder:
            command = _command("iree-run-module", self.vmfb, self.device, name, arguments, folder)
            # NumPy's format has the shape, and no bfloat16.
            kinds = ["bin" if x.dtype == torch.bfloat16 else "npy" for x in signature.results]
            paths = [Path(folder, f"result{i}.{kind}") for i, kind in enumerate(kinds)]
            process.output_of([*command, *(f"--output=@{path}" for path in paths)])
            return [
                torch.from_numpy(numpy.load(path))
                if path.suffix == ".npy"
                else torch.from_numpy(numpy.fromfile(path, numpy.int16))
                .view(torch.bfloat16)
                .view([-1 if size is None else size for size in type.shape or ()])
                for path, type in zip(paths, signature.results, strict=True)
            ]

    def seconds(self, name: str, arguments: Sequence[Argument]) -> float:
        openmp.rest_idle_threads()
        with tempfile.TemporaryDirectory(prefix="explorer-") as folder, failures_of(self.device):
            tool = "iree-benchmark-module"
            command = _command(tool, self.vmfb, self.device, name, arguments, folder)
            options = ["--benchmark_format=json", "--benchmark_min_time=0.2s", "--time_unit=ns"]
            report = json.loads(process.output_of([*command, *options]))
        return report["benchmarks"][0]["real_time"] / 1e9


def kernel_events(
    vmfb: bytes, device: Device, name: str, arguments: Sequence[Argument], calls: int
) -> list[tuple[str, float]]:
    """The kernel and the seconds of each launch in so many calls, in the order of submission."""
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
        with failures_of(device):
            benchmark = _command("iree-benchmark-module", vmfb, device, name, arguments, folder)
            process.output_of([*benchmark, *options])
            records = map(json.loads, process.output_of(report).splitlines())
    events = [x for x in records if x["type"].endswith("dispatch_event") and "duration_ns" in x]
    events.sort(key=lambda x: (x["submission_id"], x.get("command_index") or 0, x["event_id"]))
    return [(event["key"], event["duration_ns"] / 1e9) for event in events]


def _command(
    tool: str, vmfb: bytes, device: Device, name: str, arguments: Sequence[Argument], folder: str
) -> list[str]:
    module = Path(folder, "module.vmfb")
    module.write_bytes(vmfb)
    command = [_tool(tool), f"--module={module}", f"--function={name}", f"--device={device.uri}"]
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
