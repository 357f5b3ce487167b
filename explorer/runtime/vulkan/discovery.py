"""Lists the Vulkan devices, and opens those that work."""

from __future__ import annotations

import functools
import os
import warnings
from dataclasses import dataclass

from explorer.errors import DeviceError, first_line
from explorer.processes import ChildFailed, Worker
from explorer.runtime.drivers import self_test
from explorer.runtime.drivers.remote import RemoteSession
from explorer.runtime.vulkan import report
from explorer.target.gpus import Gpu

_PREFERRED = ("discrete", "integrated", "virtual", "other", "cpu")
_LISTING_SECONDS = 60


@dataclass(frozen=True)
class Usable:
    gpu: Gpu
    connect: self_test.Connect
    session: RemoteSession


class Discovery:
    """Numbers the Vulkan devices that work, so that a broken one hides none of the others."""

    def __init__(self) -> None:
        self._environment = dict(os.environ)  # a driver that is started again must be the same
        self._listed = _listed()
        self._tried: dict[Gpu, Usable | str] = {}

    def usable(self, index: int) -> Usable:
        found, reasons = [], []
        for gpu in self._listed:
            is_new = gpu not in self._tried
            if is_new:
                self._tried[gpu] = self._opened(gpu)
            if isinstance(outcome := self._tried[gpu], str):
                reasons.append((f"{gpu.name} is left out: {outcome}", is_new))
                continue
            found.append(outcome)
            if len(found) > index:
                for reason in (reason for reason, is_new in reasons if is_new):
                    warnings.warn(f"The Vulkan device {reason}.", stacklevel=2)
                return outcome
        told = [f"Vulkan lists {len(self._listed)} devices", *(reason for reason, _ in reasons)]
        raise RuntimeError("; ".join(told))

    def _opened(self, gpu: Gpu) -> Usable | str:
        if gpu.api < (1, 3):
            return f"it has Vulkan {gpu.api[0]}.{gpu.api[1]}, and IREE needs 1.3"
        address = ("vulkan", gpu.path, gpu.driver)
        connect = functools.partial(RemoteSession, address, self._environment, gpu.kind == "cpu")
        try:
            return Usable(self_test.tested(gpu, connect), connect, connect())
        except (DeviceError, RuntimeError) as error:
            return first_line(error).rstrip(".")


def _listed() -> list[Gpu]:
    chosen = os.environ.get("EXPLORER_VULKAN_TARGET", "").strip().lower()
    if chosen not in ("", "portable"):
        raise DeviceError(f"EXPLORER_VULKAN_TARGET is 'portable' or empty, not {chosen!r}.")
    try:
        with Worker(report.__file__) as worker:
            reports = worker.call("reports", timeout=_LISTING_SECONDS)
    except TimeoutError:
        raise RuntimeError("a driver hangs when it is asked for its devices") from None
    except ChildFailed:
        raise RuntimeError("a driver crashes as it is loaded") from None
    gpus = [Gpu(**fields).portable() if chosen else Gpu(**fields) for fields in reports]
    return sorted(dict.fromkeys(gpus), key=lambda gpu: _PREFERRED.index(gpu.kind))
