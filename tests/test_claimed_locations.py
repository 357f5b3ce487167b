"""A location in a model's file is only a claim: it never brings a local file's text along."""

import json
import warnings
import zipfile

import onnx
import pytest
import torch

import explorer

PRIVATE = """\
def forward(x):
    key = "hunter2"
    y = torch.relu(x)
    return exp(y, "hunter2")  # hunter2
def other(x):
    return exp(x)  # hunter2
"""
MLIR = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {{
  %a = math.sin %x : tensor<4xf32> loc({})
  %b = math.exp %a : tensor<4xf32> loc({})
  return %b : tensor<4xf32>
}}"""


@pytest.fixture
def private(tmp_path):
    (path := tmp_path / "private.py").write_text(PRIVATE)
    return path


def tracebacks(file):
    """One frame quotes nothing, and one has guessed its line."""
    return [
        f'File "{file}", line 2, in forward',
        f'File "{file}", line 3, in forward\n    y = torch.relu(x)',
    ]


def pt2_claiming(traceback, folder, model):
    torch.export.save(torch.export.export(model, (torch.ones(2),)), folder / "own.pt2")
    with zipfile.ZipFile(folder / "own.pt2") as old, zipfile.ZipFile(folder / "a.pt2", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith("models/model.json"):
                program = json.loads(data)
                for node in program["graph_module"]["graph"]["nodes"]:
                    node["metadata"]["stack_trace"] = traceback
                data = json.dumps(program)
            new.writestr(name, data)
    return folder / "a.pt2"


def shown_for(thing, folder):
    """Returns the widget's state and the handout."""
    view = explorer.explore(thing)
    view.device = "vmvx"
    view._workload.stages = lambda *_: view._workload.first_stages  # for speed
    view.save_html(folder / "handout.html")
    state = str(view.get_state())
    view.close()
    return state + (folder / "handout.html").read_text()


@pytest.mark.parametrize("load", [str, torch.export.load])
@pytest.mark.parametrize("claim", [0, 1])
def test_an_exported_program_shows_only_the_lines_that_it_quotes(private, tmp_path, load, claim):
    exported = load(pt2_claiming(tracebacks(private)[claim], tmp_path, torch.nn.ReLU()))
    computation = explorer.trace(exported)
    computation.compile("vmvx").save(tmp_path / "saved")
    saved = "".join(x.read_text() for x in (tmp_path / "saved").glob("*.json"))
    assert computation.graph.ops[0].source.code == ["", "y = torch.relu(x)"][claim]
    shown = shown_for(exported, tmp_path)
    assert "hunter2" not in shown + saved and ("y = torch.relu(x)" in shown) == bool(claim)


def test_torch_compile_does_not_vouch_for_a_loaded_programs_lines(private, tmp_path):
    loaded = torch.export.load(pt2_claiming(tracebacks(private)[0], tmp_path, torch.nn.ReLU()))
    torch.compiler.reset()
    torch.compile(loaded.module(), backend="explorer")(torch.ones(2))
    (op,) = explorer.dynamo.get_latest_computation().graph.ops
    assert op.source.place == "private.py:2" and not op.source.code
    assert "hunter2" not in shown_for(explorer.dynamo.get_latest_computation(), tmp_path)


def test_a_warning_does_not_print_a_claimed_line(private, tmp_path):
    class Bessel(torch.nn.Module):
        def forward(self, x):
            return torch.special.bessel_j0(x)

    computation = explorer.trace(pt2_claiming(tracebacks(private)[0], tmp_path, Bessel()))
    with pytest.warns(explorer.FallbackWarning) as caught:
        computation.compile("vmvx")
    (x,) = caught
    printed = warnings.formatwarning(x.message, x.category, x.filename, x.lineno)
    assert "private.py" in printed and "hunter2" not in printed


def test_a_saved_programs_source_map_is_a_claim(private, tmp_path):
    explorer.trace(lambda x: x.relu(), torch.ones(2)).compile("vmvx").save(tmp_path / "saved")
    program = explorer.load(tmp_path / "saved")
    frames = [x for op in program.graph.ops for x in op.source.stack]
    assert frames and not any(x.is_witnessed for x in frames)
    assert "tmp_path / " in frames[-1].code and "def test_a_saved" not in shown_for(
        program, tmp_path
    )


@pytest.mark.parametrize("claim", [0, 1])
def test_an_onnx_node_shows_only_the_line_that_it_quotes(private, tmp_path, claim):
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
    model = onnx.parser.parse_model(text)
    note = model.graph.node[0].metadata_props.add()
    note.key, note.value = "pkg.torch.onnx.stack_trace", tracebacks(private)[claim]
    onnx.save(model, tmp_path / "a.onnx")
    shown = shown_for(tmp_path / "a.onnx", tmp_path)
    assert "private.py" in shown and "hunter2" not in shown


@pytest.mark.parametrize(
    ("first", "second", "code"),
    [
        ("unknown", '"forward"("{}":3:8 to :21)', "y = torch.relu(x)"),
        ("unknown", '"{}":6:0', "return exp(x)"),
        ("unknown", '"{}":4:0', ""),
        ("unknown", '"{}":2:4', ""),
        ("unknown", '"forward"("{}":2:10 to :19)', ""),
        ("unknown", '"other"("{}":3:8 to :21)', ""),
        ('"forward"("/.{}":3:8 to :20)', '"forward"("{}":3:8 to :21)', ""),
    ],
    ids=["span", "op", "op by a string", "line", "constant", "function", "second guess"],
)
def test_mlir_gets_a_line_only_by_describing_it(private, first, second, code):
    stage = explorer.open_mlir(MLIR.format(first.format(private), second.format(private)))
    assert next(op for op in stage.ops if op.name == "math.exp").source.code == code


def test_a_compilers_complaint_quotes_no_claimed_line(private):
    place = f'loc("{private}":2:4)'
    stage = explorer.open_mlir(MLIR.format("unknown", "unknown"))
    bad = f"""func.func @main(%x: tensor<4xf32> {place}) -> tensor<4xf32> {{
      %y = "arith.addf"(%x) : (tensor<4xf32>) -> tensor<4xf32> {place}
      return %y : tensor<4xf32>
    }}"""
    with pytest.raises(explorer.CompileError, match=r"private\.py") as caught:
        stage.ir.modules[0].tools.run(bad)
    assert "hunter2" not in str(caught.value) + caught.value.diagnostics


def test_a_loaded_torchscript_trace_is_a_claim(private, tmp_path):
    scope = {}
    exec(compile("\ndef forward(self, x):\n    return x + x", private, "exec"), scope)
    model = type("Net", (torch.nn.Module,), {"forward": scope["forward"]})()
    torch.jit.trace(model, torch.ones(2)).save(tmp_path / "traced.pt")
    spec = {"forward": {"example_inputs": (torch.ones(2),)}}
    lowered = explorer.to_backend(
        "backend_with_compiler_demo", torch.jit.load(tmp_path / "traced.pt"), spec
    )
    sources = lowered.debug_handles.values()
    assert "private.py:3" in {x.place for x in sources} and not any(x.code for x in sources)
