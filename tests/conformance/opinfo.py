"""Checks one entry of PyTorch's OpInfo database against eager."""

import random
import warnings

import torch
from oracle import OverwrittenInput
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_map

import explorer

DTYPES = {"float32": torch.float32, "int64": torch.int64, "bool": torch.bool}
SAMPLES_PER_OP = 3
TOLERANCE = 1e-4

ENTRIES = {
    entry.full_name: entry
    for entry in op_db
    if entry.supported_dtypes("cpu") & set(DTYPES.values())
}


class Samples(torch.nn.Module):
    """Several calls of one op, so that one compile serves them all."""

    def __init__(self, entry):
        super().__init__()
        self.op = entry.op

    def forward(self, calls):
        return [self.op(first, *args, **kwargs) for first, args, kwargs in calls]


def fresh(calls):
    """Some ops write to their arguments. The copies keep their strides."""

    def copy(x):
        if not torch.is_tensor(x) or x.layout != torch.strided:
            return x
        storage = x.untyped_storage().clone()
        return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())

    return tree_map(copy, calls)


def chosen_calls(entry, dtype, count):
    """A seeded choice among the samples that eager accepts, those with elements first."""
    torch.manual_seed(0)
    calls = [(s.input, s.args, s.kwargs) for s in entry.sample_inputs("cpu", dtype, set_seed=False)]
    random.Random(entry.full_name).shuffle(calls)
    sized = [call for call in calls if not torch.is_tensor(call[0]) or call[0].numel() > 1]
    chosen = []
    for call in sized[: count - 1] + [
        c for c in calls if all(c is not s for s in sized[: count - 1])
    ]:
        try:
            Samples(entry)(fresh([call]))
        except Exception:
            continue
        chosen.append(call)
        if len(chosen) == count:
            break
    return chosen


def difference(name, actual, expected):
    """Why the results differ, or None. `empty` and its kind promise only a shape and a dtype."""
    (actual, structure), (expected, wanted) = tree_flatten(actual), tree_flatten(expected)
    if structure != wanted:
        return f"returned {structure}, not {wanted}"
    for position, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if torch.is_tensor(want) and "empty" in name:
            got, want = torch.zeros_like(got), torch.zeros_like(want)
        rounds = torch.is_tensor(want) and (want.is_floating_point() or want.is_complex())
        tolerance = TOLERANCE if rounds else 0
        try:
            torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError as error:
            return f"result {position}: {' '.join(str(error).split())}"
    return None


def check(name, device, dtypes=DTYPES, count=SAMPLES_PER_OP):
    """For each dtype that the op has: (compiled | fallback | wrong | error, details)."""
    entry = ENTRIES[name]
    labels = [label for label in dtypes if dtypes[label] in entry.supported_dtypes("cpu")]
    with warnings.catch_warnings(action="ignore"):
        calls = {label: chosen_calls(entry, dtypes[label], count) for label in labels}
        try:
            return _check_together(entry, calls, device)
        except Exception:
            return {label: _check_alone(entry, label, calls[label], device) for label in labels}


def _check_alone(entry, label, calls, device):
    try:
        return _check_together(entry, {label: calls}, device)[label]
    except OverwrittenInput as error:
        return "wrong", str(error)
    except Exception as error:
        return "error", f"{type(error).__name__}: {error}"[:300]


class _ByDtype(torch.nn.ModuleDict):
    def forward(self, calls):
        return {label: self[label](calls[label]) for label in calls}


def _check_together(entry, calls, device):
    model = _ByDtype({f"as_{label}": Samples(entry) for label in calls})
    calls = {f"as_{label}": listed for label, listed in calls.items()}
    program = explorer.trace(model, fresh(calls)).compile(device)
    torch.manual_seed(0)
    actual = program(fresh(calls))
    torch.manual_seed(0)
    expected = model(fresh(calls))
    outcomes = {}
    for label in calls:
        ops = [op for op in program._graph.ops if op.source.module == label]
        reasons = {op.name: why for op in ops if (why := _host_work(op, program._plan))}
        on_host = "; ".join(f"{name}: {why}" for name, why in reasons.items())
        if why := difference(entry.full_name, actual[label], expected[label]):
            outcomes[label] = "wrong", why
        elif not calls[label]:
            outcomes[label] = "skipped", "eager refuses every sample"
        else:
            outcomes[label] = ("fallback", on_host) if on_host else ("compiled", "")
    return {label.removeprefix("as_"): outcome for label, outcome in outcomes.items()}


def _host_work(op, plan):
    """Any work on the inputs' values counts, so reads and draws from them do too."""
    if op.handle in plan.fallbacks:
        return plan.fallbacks[op.handle]
    if op.name == "explorer.guard":
        return "Python reads a value"
    if op.kind.value == "draw" and op.operands and op.name.startswith("aten."):
        return "a draw that depends on values"
    return ""
