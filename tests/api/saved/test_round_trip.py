"""A loaded program does all that the saved one did."""

import collections
import copy
import dataclasses
import enum
import subprocess
import sys
import types
from pathlib import Path

import fixture_model
import numpy
import pytest
import tiled_fixture_model
import torch
from fixture_model import Scorer, batch
from oracle import assert_close
from torch import nn

import explorer
from explorer import ExplorerError, GuardError
from explorer.execution.plan import CompiledSegment, HostSegment, Options, Plan
from explorer.graph import Frame, Graph, Op, Scope, Source
from explorer.recording.tracing.arguments import Signature
from explorer.recording.tracing.trace import Recording
from explorer.runtime.devices import open_device
from explorer.target import Fault

FIRST_VERSION = Path(fixture_model.__file__).parent / "fixtures" / "version_1" / "program"

pytestmark = pytest.mark.filterwarnings("ignore::explorer.errors.FallbackWarning")


@pytest.fixture
def reloaded(tmp_path):
    """Saved twice over, since a loaded program can be saved too."""

    def reload(model, *args, device="vmvx", **kwargs):
        explorer.trace(model, *args, **kwargs).compile(device).save(tmp_path / "first")
        explorer.load(tmp_path / "first").save(tmp_path / "second")
        return explorer.load(tmp_path / "second")

    return reload


def with_one_seed(function, *args, **kwargs):
    torch.manual_seed(3)
    return function(*args, **kwargs)


def assert_scores_like_eager(program):
    model = Scorer()
    for ids in [(3, 0, 2), (1, 2, 3, 3, 0)]:
        ours, eagers = batch(*ids), batch(*ids)
        actual, expected = with_one_seed(program, ours, scale=2.0), with_one_seed(model, eagers)
        assert_close((actual["summary"], ours), (expected["summary"], eagers))
        assert actual["summary"].rows == len(ids) // 2 and actual["version"] == (1, None)
    untouched = batch(4, 0)
    with pytest.raises(IndexError, match=r'self.table\(batch\["ids"\]\)'):
        program(untouched, scale=2.0)
    assert untouched["seen"] == 0
    with pytest.raises(GuardError, match=r"x.sum\(\) > 100"):
        program(batch(*[3] * 40), scale=2.0)
    with pytest.raises(GuardError, match=r"scale: expected 2.0, got 2"):
        program(batch(0, 1), scale=2)


def test_guards_checks_draws_host_ops_writes_and_sizes_survive(reloaded, device):
    example = batch(0, 1, 3) | {"ids": explorer.dynamic(torch.tensor([0, 1, 3]), 0)}
    assert_scores_like_eager(reloaded(Scorer(), example, scale=2.0, device=device))


@pytest.mark.parametrize("options", [{}, {"device": "cpu", "recompile": True}])
def test_a_first_version_program_still_runs(options):
    assert_scores_like_eager(explorer.load(FIRST_VERSION, **options))


@pytest.mark.parametrize("is_fixture", [True, False])
def test_changes_to_arguments_survive(reloaded, is_fixture):
    remember, ours, eagers = fixture_model.remember, fixture_model.memory(), fixture_model.memory()
    second_version = FIRST_VERSION.parents[1] / "version_2" / "program"
    x = torch.ones(2)
    program = explorer.load(second_version) if is_fixture else reloaded(remember, x, ours)
    for x in torch.randn(3, 2):
        total, returned = program(x, ours)
        assert_close((total, ours["recent"]), (remember(x, eagers)[0], eagers["recent"]))
        assert returned is ours and torch.equal(ours["totals"].all, eagers["totals"].all)


def test_a_loaded_program_has_the_same_stages_and_sources(tmp_path):
    model, x = nn.Sequential(nn.Linear(3, 2), nn.ReLU()), torch.randn(2, 3)
    computation = explorer.trace(model, x)
    computation.set_parameter_name("0.weight", 'a "weight"\n')
    program = computation.compile("cpu")
    program.save(tmp_path)
    loaded = explorer.load(tmp_path)
    assert loaded.debug_string() == program.debug_string()
    for ours, original in zip(loaded.graph.ops, program.graph.ops, strict=True):
        assert ours.source.scopes == original.source.scopes
        for frame, twin in zip(ours.source.stack, original.source.stack, strict=True):
            assert frame.is_in(twin.file) and dataclasses.replace(frame, file=twin.file) == twin
    for name in ("aten", "torch", "linalg", "asm"):
        assert loaded.stages[name].to_string() == program.stages[name].to_string()
    places = ([list(map(str, d.sources)) for d in x.dispatches] for x in (loaded, program))
    assert next(places) == next(places)
    assert loaded.verify(x).ok and "recorded ops" in str(loaded.verify(x))
    explorer.explore(loaded).save_html(tmp_path / "loaded.html")
    assert "0.bias" in (tmp_path / "loaded.html").read_text()
    loaded.draw().save(tmp_path / "loaded.svg")
    assert "ReLU" in (tmp_path / "loaded.svg").read_text()


def test_saving_keeps_the_present_state(tmp_path):
    model, x = nn.BatchNorm1d(2, momentum=0.5), torch.randn(4, 2)

    def step(x):
        return model(x), model.running_mean.clone()

    program = explorer.trace(step, x).compile("vmvx")
    program(x), step(x)
    program.save(tmp_path)
    assert_close(explorer.load(tmp_path)(x), step(x))


def test_generators_and_seeds_survive(reloaded):
    def function(x):
        own = torch.rand(3, generator=torch.Generator().manual_seed(5))
        torch.manual_seed(7)
        return x + own + nn.functional.rrelu(x, training=True)

    x = torch.tensor([-1.0, 2, -3])
    loaded = reloaded(function, x)
    assert_close([loaded(x), loaded(x)], [function(x), function(x)])


def test_conditions_on_sizes_and_overlap_survive(reloaded):
    def function(x, y):
        y.add_(1)
        return x + 1 if x.shape[0] % 2 == 0 and x.shape[0] > 2 else x

    loaded = reloaded(function, explorer.dynamic(torch.ones(4), 0), torch.ones(2))
    x = torch.ones(6)
    assert loaded(x, torch.ones(2)).tolist() == [2] * 6
    with pytest.raises(GuardError, match="s0 = 5"):
        loaded(torch.ones(5), torch.ones(2))
    with pytest.raises(GuardError, match="overlap"):
        loaded(x, x[:2])


def test_weights_of_any_dtype_survive(reloaded):
    dtypes = (torch.bool, torch.uint8, torch.bfloat16, torch.float64, torch.complex128)
    weights = [torch.randn(2).to(dtype) for dtype in dtypes] + [torch.ones(0, 2)]
    assert_close(reloaded(lambda: weights)(), weights, rtol=0, atol=0)


def test_a_program_for_mlir_jit_survives(reloaded):
    model, x = nn.Linear(3, 2), torch.randn(2, 3)
    assert_close(reloaded(model, x, device="mlir-jit")(x), model(x))


class Mode(enum.Enum):
    FAST, EXACT = 1, 2


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    note: object


Point = collections.namedtuple("Point", "x y")
CONSTANTS = (
    *(
        1,
        1.0,
        True,
        -0.0,
        float("inf"),
        2**70,
        1j,
        "é\n",
        b"\0",
        None,
        ...,
        slice(1, None),
        range(3),
    ),
    *({2, 3}, torch.Size([1]), torch.half, torch.channels_last, torch.device("cpu"), Mode.FAST),
    *(numpy.float32(0.5), Pair, Pair(1, [{"a": (2,)}]), types.SimpleNamespace(a=1)),
)


def test_results_keep_their_classes_where_the_process_has_them(reloaded):
    def function(x):
        return [
            (x,),
            {1: x, ("a", 2): []},
            collections.OrderedDict(b=x),
            collections.deque([x]),
            Point(x, 2),
            x.max(0),
            Pair(x, "note"),
            CONSTANTS,
        ]

    x = torch.tensor([2.0])
    actual, expected = reloaded(function, x)(x), function(x)
    assert repr(actual) == repr(expected)
    assert [type(part) for part in actual] == [type(part) for part in expected]


def test_arguments_match_by_value_and_by_class_name(reloaded):
    x = torch.ones(2)
    loaded = reloaded(lambda point, settings: point.x, Point(x, Mode.FAST), CONSTANTS)
    same_name = collections.namedtuple("Point", "x y")
    assert torch.equal(loaded(same_name(x, Mode.FAST), copy.deepcopy(CONSTANTS)), x)
    for point, settings in [
        ((x, Mode.FAST), CONSTANTS),
        (Point(x, Mode.EXACT), CONSTANTS),
        (Point(x, Mode.FAST), (1.0, *CONSTANTS[1:])),
        (Point(x, Mode.FAST), (*CONSTANTS[:-2], Pair(1, [{"a": (3,)}]), CONSTANTS[-1])),
        (Point(x, print), CONSTANTS),
    ]:
        with pytest.raises(GuardError):
            loaded(point, settings)


def test_a_hugging_face_model_runs_in_a_process_without_its_code(tmp_path):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, n_positions=4)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 5, 2]])
    explorer.trace(model, input_ids=ids).compile("cpu", optimize=False).save(tmp_path / "gpt")
    expected, here = model(input_ids=ids), explorer.load(tmp_path / "gpt")(input_ids=ids)
    assert type(here) is type(expected)
    assert here.past_key_values.get_seq_length() == 3
    script = """
import subprocess, sys, numpy, torch, explorer
subprocess.Popen = None  # nothing is compiled
output = explorer.load("gpt")(input_ids=torch.tensor([[1, 5, 2]]))
assert output[0] is output["logits"] and output.loss is None and "transformers" not in sys.modules
numpy.savez("results", output.logits, output[1].layers[0].keys)  # the cache, whose name varies
batch = {"ids": torch.tensor([1, 2]), "seen": torch.ones(1)}
summary = explorer.load(sys.argv[1])(batch, 2.0)["summary"]
assert summary.rows == 1 and "fixture_model" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, FIRST_VERSION], cwd=tmp_path, check=True)
    logits, keys = map(torch.from_numpy, numpy.load(tmp_path / "results.npz").values())
    assert_close((logits, keys), (expected.logits, expected.past_key_values.layers[0].keys))


def test_a_single_use_program_stays_so(reloaded):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(x):
        model(x).sum().backward()
        optimizer.step()

    loaded = reloaded(step, torch.ones(2))
    loaded(torch.ones(2))
    with pytest.raises(ExplorerError, match="one call only"):
        loaded(torch.ones(2))


def test_a_loaded_program_draws_the_same_calls_and_arguments(reloaded):
    layer = nn.Linear(2, 2)
    loaded = reloaded(nn.Sequential(nn.Tanh(), layer, layer), torch.ones(2))
    assert "Linear 2 ×2" in [node.label for node in loaded.draw().nodes]
    assert loaded.draw(focus="1").nodes[0].label == "input"
    assert [x.name for x in loaded.recording.module_arguments["1"].values()] == ["input"]


def test_a_loaded_program_draws_its_named_sizes_and_frozen_weights(reloaded):
    loaded = reloaded(
        nn.Linear(2, 3).requires_grad_(False), explorer.dynamic(torch.ones(4, 2), B=0)
    )
    svg = loaded.draw(mark_frozen=True).to_svg()
    assert ">B×3<" in svg and ">frozen<" in svg


SAVED_FIELDS = {
    Recording: "graph state signature result returned writes examples single_use updates "
    "refusal origin module_arguments orders size_names trainable file",
    Signature: "positional expected types paths sharing pinned layouts source _attributes "
    "_by_value",
    Graph: "inputs ops outputs names weights conditions constants at_load donated launches",
    Op: "name args results kwargs target kind handles sources absent tier regions",
    Source: "stack scopes phase",
    Frame: "file line function code cell is_witnessed",
    Scope: "path kind settings call",
    Plan: "target options graph segments values tiers fallbacks conditions lifted rewrites "
    "unfit_kernels edits misses",
    Options: "optimize strict kernels schedules disabled passes",
    CompiledSegment: "functions graph binary rewrites",
    HostSegment: "ops at_load",
}


@pytest.mark.parametrize("kind", SAVED_FIELDS)
def test_no_field_has_been_added_that_saving_would_drop(kind):
    """If this fails, make explorer/api/saved handle the new field, and then list it above."""
    assert {field.name for field in dataclasses.fields(kind)} == set(SAVED_FIELDS[kind].split())


def test_a_binary_that_was_saved_with_the_fusion_that_repeats_sums_is_compiled_again(tmp_path):
    def model(g):
        return (s := g.sum(0)), (g + s).sum()

    g, device = torch.ones(64, 100), open_device("cpu")
    faulty = dataclasses.replace(device.target, faults=device.target.faults - {Fault.REPEATED_SUMS})
    program = explorer.trace(model, g).lower(faulty).load(device)
    assert not program(g)[0].equal(model(g)[0])
    program.save(tmp_path)
    assert_close(explorer.load(tmp_path)(g), model(g))


@pytest.mark.parametrize("device", ["cpu", "vulkan", "vmvx"])
@pytest.mark.parametrize(
    "version", ["version_1", pytest.param("version_2", marks=pytest.mark.long)]
)
def test_a_released_program_with_the_tiled_kernel_loads_on_every_device(version, device):
    folder, inputs = (
        FIRST_VERSION.parents[1] / version / "tiled_program",
        tiled_fixture_model.inputs(),
    )
    results = explorer.load(folder, device, recompile=True)(*inputs)
    torch.testing.assert_close(results, tiled_fixture_model.products(*inputs), rtol=1e-4, atol=1e-4)
