"""Counts of the work done, and what `VERBOSE=1` prints."""

from __future__ import annotations

import collections
import os
from dataclasses import dataclass, field, replace

from explorer.execution.plan import Plan
from explorer.graph import Tier


@dataclass
class Metrics:
    compiles: int = 0  # graphs for which the compiler had to run
    cache_hits: int = 0  # graphs whose binaries were in memory or on disk
    executions: int = 0
    fallbacks: dict[str, int] = field(default_factory=collections.Counter)  # ops done by the host
    kernels: dict[str, int] = field(default_factory=collections.Counter)  # by a given kernel
    draws: int = 0
    reads: int = 0

    def count(self, plan: Plan, compiled: bool) -> None:
        """Counts one execution of a plan."""
        self.executions += 1
        self.compiles += compiled
        self.cache_hits += bool(plan.compiled) and not compiled
        for handle in plan.fallbacks:
            self.fallbacks[plan.graph.ops[handle].name] += 1
        for handle, tier in plan.tiers.items() if plan.options.kernels.given else ():
            if tier is Tier.KERNEL:
                self.kernels[plan.graph.ops[handle].name] += 1

    def copy(self) -> Metrics:
        return replace(self, fallbacks=dict(self.fallbacks), kernels=dict(self.kernels))


def is_verbose() -> bool:
    return os.environ.get("VERBOSE", "").lower() not in ("", "0", "false", "no", "off")


def report(message: str) -> None:
    if is_verbose():
        print(f"explorer: {message}")
