"""Calls compiled code atomically: all of a call's effects happen or none, even on an interrupt."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from explorer.execution.run import Run
from explorer.processes.interrupts import DeferredInterrupts
from explorer.recording import host, torch_private
from explorer.runtime.buffers import Buffer

Result = TypeVar("Result")


def call(
    run: Run,
    finish: Callable[[list[Buffer]], Result],
    written: Mapping[int, torch.Tensor],
    *,
    changes_state: bool = False,
    may_alias: bool = False,
    is_dry: bool = False,
) -> Result:
    """Executes the run, and returns what `finish` makes of its outputs.

    `written` maps an output's position to the caller's tensor that receives it. `changes_state`
    says that `finish` has effects too, and `may_alias` that an output may be a view of a written
    tensor. The random generators are put back if the call raises or `is_dry`.
    """
    random_ops = run.plan.random_ops
    generators = host.generators_of(random_ops) if random_ops else ()
    states = [(generator, generator.get_state()) for generator in generators]
    with DeferredInterrupts() as interrupts:
        is_committed = False
        try:
            with torch_private.plain_eager():
                outputs = run.execute(interrupts)
                if written or changes_state or states:
                    interrupts.defer()
                values = [_new_value(outputs[n], x, may_alias) for n, x in written.items()]
                result = finish(outputs)
            for target, value in zip(written.values(), values, strict=True):
                _write_back(target, value)
            is_committed = not is_dry
        finally:
            for generator, state in () if is_committed else states:
                generator.set_state(state)
    return result


def _new_value(output: Buffer, target: torch.Tensor, may_alias: bool) -> torch.Tensor:
    """Returns an output's values, copied if writing to another target could change them."""
    value = output.to_host()
    return output.copy() if may_alias and not _is_in_place(target, value) else value


def _is_in_place(target: torch.Tensor, value: torch.Tensor) -> bool:
    is_plain = type(target) in (torch.Tensor, torch.nn.Parameter) and target.is_contiguous()
    return is_plain and target.data_ptr() == value.data_ptr()


def _write_back(target: torch.Tensor, value: torch.Tensor) -> None:
    """Gives the caller's tensor its new value, which a donated tensor holds already."""
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if not _is_in_place(target, value):
            target.copy_(value)
        elif not target.is_inference():
            torch.autograd.graph.increment_version(target)
