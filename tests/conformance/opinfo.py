"""Checks one entry of PyTorch's OpInfo database against eager."""

import random
import warnings

import torch
from conformance import awkward
from oracle import OverwrittenInput
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_map

import explorer
from explorer.errors import GuardError
from explorer.graph import resolve

DTYPES = {"float32": torch.float32, "int64": torch.int64, "bool": torch.bool}
RESIZED = ("awkward", "dynamic")  # one float32 sample each, traced at the new size or at the old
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
        if _eager_accepts(entry, call):
            chosen.append(call)
        if len(chosen) == count:
            break
    return chosen


def _eager_accepts(entry, call):
    try:
        Samples(entry)(fresh([call]))
    except Exception:
        return False
    return True


def resized_call(entry, calls, device):
    """A label, a call to trace and a call to run; or None. To save time, an op gets a fixed
    awkward size on one device and a dynamic size on the other."""
    draw = random.Random(f"{entry.full_name} {device}")
    is_dynamic = (random.Random(entry.full_name).random() < 0.5) == (device == "cpu")
    for call in calls:
        size, resized = awkward.stretched(entry, call, draw) or (None, None)
        if size and _eager_accepts(entry, resized):
            if is_dynamic and _serves(entry, call, size, resized):
                return "dynamic", awkward.marked_dynamic(fresh(call), size), resized
            return "awkward", fresh(resized), resized
    return None


def _serves(entry, call, size, resized):
    """Whether the op can be traced with the size free, under guards that the new size passes."""
    try:
        traced = explorer.trace(Samples(entry), [awkward.marked_dynamic(fresh(call), size)])
        _, sizes = traced.recording.signature.match([[resized]], {})
    except explorer.ExplorerError:
        return False
    except Exception:
        return True  # the check itself reports it
    guards = [condition.holds for condition in traced.recording.graph.conditions]
    reads = any(op.name == "explorer.guard" for op in traced.recording.graph.ops)
    return not reads and all(g.free_symbols <= sizes.keys() and resolve(g, sizes) for g in guards)


def difference(name, actual, expected, is_resized=False):
    """Why the results differ, or None. `empty` and its kind promise only a shape and a dtype.

    The terms of a long sum cancel, so a resized call is judged at the median size of its results.
    """
    (actual, structure), (expected, wanted) = tree_flatten(actual), tree_flatten(expected)
    if structure != wanted:
        return f"returned {structure}, not {wanted}"
    for position, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if torch.is_tensor(want) and "empty" in name:
            got, want = torch.zeros_like(got), torch.zeros_like(want)
        rounds = torch.is_tensor(want) and (want.is_floating_point() or want.is_complex())
        tolerance = TOLERANCE if rounds else 0
        scale = _typical_size(want) if rounds and is_resized else 1
        try:
            torch.testing.assert_close(
                got, want, rtol=tolerance, atol=tolerance * scale, equal_nan=True
            )
        except AssertionError as error:
            return f"result {position}: {' '.join(str(error).split())}"
    return None


def _typical_size(tensor):
    sizes = tensor.abs().float()
    return max(1.0, sizes[sizes.isfinite()].median().nan_to_num().item())


def labels_of(name, dtypes=DTYPES):
    return [label for label in dtypes if dtypes[label] in ENTRIES[name].supported_dtypes("cpu")]


def check(name, device, dtypes=DTYPES, count=SAMPLES_PER_OP):
    """For each dtype that the op has, and for one of `RESIZED`: (an outcome, details)."""
    entry = ENTRIES[name]
    with warnings.catch_warnings(action="ignore"):
        calls = {x: chosen_calls(entry, dtypes[x], count) for x in labels_of(name, dtypes)}
        examples = fresh(calls)
        if found := resized_call(entry, calls.get("float32", ()), device):
            label, example, call = found
            examples[label], calls[label] = [example], [call]
        try:
            return _check_together(entry, examples, calls, device)
        except Exception:
            return {x: _check_alone(entry, x, examples[x], calls[x], device) for x in calls}


def _check_alone(entry, label, examples, calls, device):
    try:
        return _check_together(entry, {label: examples}, {label: calls}, device)[label]
    except OverwrittenInput as error:
        return "wrong", str(error)
    except Exception as error:
        is_guarded = label == "dynamic" and type(error) is GuardError
        is_refusal = type(error) is explorer.ExplorerError or is_guarded
        return "refused" if is_refusal else "error", f"{type(error).__name__}: {error}"[:300]


class _ByDtype(torch.nn.ModuleDict):
    def forward(self, calls):
        return {label: self[label](calls[label]) for label in calls}


def _check_together(entry, examples, calls, device):
    model = _ByDtype({f"as_{label}": Samples(entry) for label in calls})
    examples, calls = ({f"as_{label}": x[label] for label in x} for x in (examples, calls))
    program = explorer.trace(model, examples).compile(device)
    torch.manual_seed(0)
    actual = program(fresh(calls))
    torch.manual_seed(0)
    expected = model(fresh(calls))
    outcomes = {}
    for label in calls:
        ops = [op for op in program.graph.ops if op.source.module == label]
        reasons = {op.name: why for op in ops if (why := _host_work(op, program.plan))}
        on_host = "; ".join(f"{name}: {why}" for name, why in reasons.items())
        is_resized = label.removeprefix("as_") in RESIZED
        if why := difference(entry.full_name, actual[label], expected[label], is_resized):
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
