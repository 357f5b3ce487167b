"""Compares a program's results with a function's, where the two have no ops in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from explorer.analysis.numerics.closeness import tolerance_for
from explorer.analysis.numerics.edit_bisection import EditHistory, GuiltyEdit, Outputs
from explorer.analysis.numerics.verify import Verification
from explorer.analysis.trials import Trial
from explorer.api.opened.calls import as_host_tensor
from explorer.api.unit import Baseline, Unit
from explorer.errors import ExplorerError
from explorer.execution.run import Executable
from explorer.recording.structure import flatten, unflatten
from explorer.runtime.buffers import Buffer


def compare(
    unit: Unit,
    trial: Trial,
    history: EditHistory,
    baseline: Baseline,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Verification:
    """Compares the results of `trial` with the baseline's on copies of the same arguments."""

    def results(code: Executable) -> list[torch.Tensor]:
        outputs = [Buffer(x) for x in trial.on_device(code)]
        return _tensors_in(unit.result(outputs, trial.sizes, None))

    def culprits(differ: Callable[[Outputs, Outputs], bool]) -> list[GuiltyEdit]:
        return history.culprits(results, differ)

    tensors: list[torch.Tensor] = []
    structure = flatten((tuple(args), dict(kwargs)), torch.is_tensor, tensors)
    args, kwargs = unflatten(structure, [x.detach().clone() for x in tensors])
    actual = results(trial.executable)
    with trial.same_rng():
        expected = _tensors_in(baseline.function(*args, **kwargs))
    if len(actual) != len(expected):
        raise ExplorerError(
            f"The program has {len(actual)} results, and {baseline.label} has {len(expected)}."
        )
    inputs = (x for x in trial.inputs if isinstance(x, Buffer))
    tolerance = tolerance_for([*(x.dtype for x in inputs), *(x.dtype for x in actual)])
    if len(names := unit.output_names()) != len(actual):
        names = [f"result {n}" for n in range(len(actual))]
    outputs = [(*each, tolerance) for each in zip(names, actual, expected, strict=True)]
    labels = trial.executable.device.name, baseline.label
    return Verification(labels, outputs, _edits=(trial.graph, culprits))


def _tensors_in(result: Any) -> list[torch.Tensor]:
    """Returns the tensors, arrays and numbers in a nested result, as tensors."""
    leaves: list[Any] = []
    flatten(result, lambda x: hasattr(x, "__array__") or isinstance(x, int | float), leaves)
    return [as_host_tensor(x) for x in leaves]
