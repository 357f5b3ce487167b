"""A device's peak rate of arithmetic and its memory bandwidth, measured once and kept on disk."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable
from numbers import Real
from typing import NamedTuple

import torch

from explorer.compiler import cache
from explorer.compiler.compilation import compile_mlir
from explorer.errors import ExplorerError
from explorer.recording import torch_private
from explorer.runtime import loading
from explorer.runtime.buffers import Buffer
from explorer.runtime.devices import Device, open_device

_FORMAT = "roofs 1"
_CHAINS, _FMAS_PER_CHAIN = 12, 32  # enough independent chains to hide an FMA's latency
_LARGER_THAN_CACHES = 2**26  # floats
_SECONDS = 0.25  # for the repeats of one measurement
_ELEMENTWISE = """
func.func @main(%input: tensor<{count}xf32>) -> tensor<{count}xf32> {{
  %empty = tensor.empty() : tensor<{count}xf32>
  %result = linalg.generic {{iterator_types = ["parallel"],
      indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>]}}
      ins(%input : tensor<{count}xf32>) outs(%empty : tensor<{count}xf32>) {{
  ^bb0(%x: f32, %unused: f32):
    {body}
    linalg.yield %y : f32
  }} -> tensor<{count}xf32>
  return %result : tensor<{count}xf32>
}}"""


class Roofs(NamedTuple):
    peak_flops: float  # of f32, per second
    bandwidth: float  # bytes per second

    @classmethod
    def checked(cls, peak_flops: object, bandwidth: object) -> Roofs:
        rates = {"peak_flops": peak_flops, "bandwidth": bandwidth}
        for name, rate in rates.items():
            if not isinstance(rate, Real) or not 0 < float(rate) < math.inf:
                raise ExplorerError(
                    f"{name}= is a positive number per second, such as 2e11, and not {rate!r}."
                )
        return cls(*map(float, rates.values()))  # type: ignore[arg-type]

    def seconds(self, flops: int | None, moved: int | None) -> float:
        """Returns the least time for a kernel. What is not known is taken to cost nothing."""
        return max((flops or 0) / self.peak_flops, (moved or 0) / self.bandwidth)


def roofs_of(device: Device, remeasure: bool = False) -> Roofs:
    """Returns a device's roofline limits. A software Vulkan driver has the CPU's."""
    gpu = device.target.gpu
    if device.shares_memory or not device.runs_vmfb or (gpu and gpu.kind == "cpu"):
        device = open_device("cpu")
    threads = torch.get_num_threads() if device.shares_memory else 0
    key = cache.key_for(_FORMAT, device.description, device.target.host, device.uri, str(threads))
    if not remeasure and (kept := cache.read(key)):
        return Roofs(*json.loads(kept))
    if remeasure or key not in _measured:  # the disk may be read-only
        with torch_private.plain_eager():
            _measured[key] = measure(device)
        cache.write(key, json.dumps(_measured[key]).encode())
    return _measured[key]


_measured: dict[str, Roofs] = {}


def measure(device: Device) -> Roofs:
    """Times chains of FMAs and a pass over a large array. On the CPU, PyTorch's matmul and its
    sum may do better, since they write almost nothing."""
    is_cpu = device.shares_memory
    long = torch.ones(_LARGER_THAN_CACHES, dtype=torch.float32, device="cpu")
    short = long[: 2**18 if is_cpu else 2**22]
    peak = 2 * _CHAINS * (_FMAS_PER_CHAIN + 1) * len(short) / _on(device, _fma_chains(), short)
    bandwidth = 2 * long.nbytes / _on(device, "%y = arith.addf %x, %x : f32", long)
    if is_cpu:
        square, copy = long[: 2**20].view(1024, 1024), long.clone()
        peak = max(peak, 2 * 1024**3 / _best(lambda: square @ square))
        copying, reading = _best(lambda: copy.copy_(long)), _best(long.sum)
        bandwidth = max(bandwidth, 2 * long.nbytes / copying, long.nbytes / reading)
    return Roofs(peak, bandwidth)


def _fma_chains() -> str:
    """Returns MLIR for independent FMA chains, with distinct seeds so that none are merged."""
    lines = []
    for chain in range(_CHAINS):
        lines.append(f"%s{chain}_0 = arith.constant {chain + 1}.0 : f32")
    for step in range(_FMAS_PER_CHAIN):
        for chain in range(_CHAINS):
            lines.append(f"%s{chain}_{step + 1} = math.fma %x, %x, %s{chain}_{step} : f32")
    total = "%x"
    for chain in range(_CHAINS):
        result = "%y" if chain == _CHAINS - 1 else f"%t{chain}"
        lines.append(f"{result} = math.fma %s{chain}_{_FMAS_PER_CHAIN}, %x, {total} : f32")
        total = result
    return "\n    ".join(lines)


def _on(device: Device, body: str, data: torch.Tensor) -> float:
    text = _ELEMENTWISE.format(count=len(data), body=body)
    module, inputs = loading.load(compile_mlir(text, device.target, True), device), [Buffer(data)]
    return _best(lambda: module.call("main", inputs, [torch.float32]))


def _best(work: Callable[[], object]) -> float:
    """Returns the shortest of several runs, since other processes can only slow one down."""
    times: list[float] = []
    while len(times) < 4 or sum(times) < _SECONDS:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)
