import dataclasses
import inspect
import io
import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import explorer
from explorer import ExplorerError, GuardError

DEMO = "backend_with_compiler_demo"


class Add(nn.Module):
    def forward(self, x, h):
        return x + h


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.tensor([0.1, -2.0, float("inf")]))

    def forward(self, x):
        return torch.sub(x, self.offset, alpha=2)


class Square(nn.Module):
    def forward(self, x):
        return x * x


class Nested(nn.Module):
    def __init__(self, last=None):
        super().__init__()
        self.add = Add()
        self.tail = nn.Sequential(Shift(), last or nn.Identity())

    def forward(self, x, h):
        unused = x.sin()  # noqa: F841
        return self.tail(self.add(x, h)) - x

    @torch.jit.export
    def both(self, x, h):
        return {"difference": h - x, "same": x}


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if text in line)


def spec(*inputs, **options):
    return {"forward": {"example_inputs": inputs, **options}}


def interpreted(model, *inputs, **options):
    """Lowers to a backend that can run any graph, by looking each node up in torch.ops."""
    kept = {}

    def preprocess(graphs, generate_debug_handles):
        kept.update(graphs)
        return {name: name.encode() for name in graphs}

    def execute(blob, tensors):
        graph = kept[blob.decode()]
        known = dict(zip(graph.inputs, tensors, strict=True))
        for node in graph:
            known[node] = evaluate(node, [known[x] for x in node.inputs])
        return [known[x] for x in graph.outputs]

    def evaluate(node, operands):
        match node.kind:
            case "prim::Constant":
                return node.value
            case "prim::ListConstruct":
                return operands
            case "prim::TupleIndex":
                return operands[0][operands[1]]
        space, name, overload = [*node.name.split("."), "default"][:3]
        op = getattr(getattr(getattr(torch.ops, space), name), overload)
        formal = op._schema.arguments
        named = {a.name: x for a, x in zip(formal, operands, strict=True) if a.kwarg_only}
        return op(*operands[: len(operands) - len(named)], **named)

    explorer.register_backend("interpreter", preprocess, execute)
    return explorer.to_backend("interpreter", model, spec(*inputs, **options))


def scripted(model, inputs):
    return torch.jit.script(model)


def reloaded(model, inputs):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.fixture(params=[lambda model, inputs: model, scripted, reloaded, torch.jit.trace])
def form(request):
    return request.param


@pytest.fixture
def inputs():
    return torch.randn(3), torch.randn(3)


def test_the_demo_blob_has_the_documented_form(form, inputs):
    lowered = explorer.to_backend(DEMO, form(Add(), inputs), spec(*inputs))
    assert lowered.blobs == {"forward": "prim::Constant#1<debug_handle>0,aten::add<debug_handle>1"}
    assert torch.equal(lowered(*inputs), inputs[0] + inputs[1])


def test_a_nested_module_is_flattened_without_its_dead_code(form, inputs):
    model = Nested()
    lowered = explorer.to_backend(DEMO, form(model, inputs), spec(*inputs))
    x, h = torch.randn(3), torch.randn(3)
    assert torch.equal(lowered(x, h=h), model(x, h))
    ops = [node for node in lowered.graphs["forward"] if node.kind != "prim::Constant"]
    assert [(op.kind, op.source.module, op.source.line) for op in ops] == [
        ("aten::add", "add", line_of(Add.forward, "x + h")),
        ("aten::sub", "tail.0", line_of(Shift.forward, "torch.sub")),
        ("aten::sub", "", line_of(Nested.forward, "- x")),
    ]
    weight, alpha = ops[1].inputs[1:]
    assert (weight.kind, weight.name, alpha.value) == ("prim::Constant", "tail.0.offset", 2)
    hierarchy = [(scope.path, scope.kind) for scope in lowered.debug_handles[4].scopes]
    assert hierarchy == [("", "Nested"), ("tail", "Sequential"), ("tail.0", "Shift")]


def test_the_demo_refuses_mul_at_its_line(form, inputs):
    with pytest.raises(ExplorerError, match=r"(?s)aten::mul.*return x \* x.*tail.1") as caught:
        explorer.to_backend(DEMO, form(Nested(Square()), inputs), spec(*inputs))
    source = caught.value.source
    assert (source.file, source.line) == (__file__, line_of(Square.forward, "x * x"))


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: torch.cat([x, x]), "aten::cat"),
        (lambda x: x.max(0).values, "aten::max"),
        (torch.rand_like, "aten::rand_like"),
        (explorer.python_op(lambda x: x), "python::<lambda>"),
    ],
)
def test_the_demo_names_the_op_that_the_user_wrote(function, kind):
    with pytest.raises(ExplorerError, match=f"at {kind}:"):
        explorer.to_backend(DEMO, function, spec(torch.ones(2)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, h: h,
        lambda x, h: x,
        lambda x, h: (h - x, x + 1e-30, x - -3),
        lambda x, h: (x + h) - (h + h) + True,
        lambda x, h: x + torch.tensor([[1, 2, 3], [4, 5, 6]]) + 1j,
    ],
)
def test_the_demo_runs_any_arrangement_of_its_ops(function, inputs):
    lowered = explorer.to_backend(DEMO, function, {"forward": inputs})
    torch.testing.assert_close(lowered(*inputs), function(*inputs), rtol=0, atol=0)


def test_the_blob_is_what_runs(inputs):
    lowered = explorer.to_backend(DEMO, Add(), spec(*inputs))
    lowered._blobs["forward"] = lowered.blobs["forward"].replace("add", "sub")
    assert torch.equal(lowered(*inputs), inputs[0] - inputs[1])
    lowered._blobs["forward"] = lowered.blobs["forward"].replace("sub", "div")
    with pytest.raises(ExplorerError, match=r"(?s)failed to run forward.*return x \+ h"):
        lowered(*inputs)


@pytest.mark.parametrize("prepare", [lambda model: model, torch.jit.script])
def test_each_method_has_its_blob_and_its_own_handles(prepare, inputs):
    model = Nested()
    lowered = explorer.to_backend(DEMO, prepare(model), {"forward": inputs, "both": inputs})
    torch.testing.assert_close(lowered.both(*inputs), model.both(*inputs))
    assert lowered.blobs["both"].startswith("prim::Constant#1<debug_handle>7,")
    assert lowered.debug_handles[8].line == line_of(Nested.both, "h - x")


def test_nodes_are_read_only_and_options_reach_the_backend(inputs):
    model = Nested()
    graph = interpreted(model, *inputs, level=3).graphs["forward"]
    assert graph.options == {"level": 3}
    assert "%3 : f32[3] = aten::add(%0, %1, %2)" in repr(graph)
    with pytest.raises(dataclasses.FrozenInstanceError):
        graph.nodes[0].kind = "aten::mul"
    graph.nodes[2].value.zero_()
    assert model.tail[0].offset[1] == -2


def test_a_graph_holds_all_that_a_backend_needs_for_a_real_model(form):
    model = nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.MaxPool2d(2), nn.Upsample(scale_factor=2.0),
        nn.Flatten(2), nn.LayerNorm(16), nn.ReLU(inplace=True), nn.Linear(16, 3), nn.Softmax(-1),
    ).eval()  # fmt: skip
    x = torch.randn(2, 1, 6, 6)
    torch.testing.assert_close(interpreted(form(model, x), x)(x * 2), model(x * 2))


class Looping(nn.Module):
    def forward(self, x, times: int = 2, scale: float | None = None):
        parts: list[torch.Tensor] = []
        for i in range(times):
            parts.append(x + i if i % 2 == 0 else negated(x))
        if scale is not None:
            parts[0] = parts[0] * scale
        first, second = torch.stack(parts).to(torch.float64).chunk(2, dim=x.dim())
        return first - second


def negated(x):
    return -x


def test_torchscript_control_flow_and_helper_functions():
    x = torch.randn(4)
    lowered = interpreted(torch.jit.script(Looping()), x, 3, example_kwargs={"scale": 0.5})
    torch.testing.assert_close(lowered(x, 3, 0.5), Looping()(x, 3, 0.5))
    (negation,) = (node for node in lowered.graphs["forward"] if node.kind == "aten::neg")
    assert [frame.code for frame in negation.source.stack[-2:]] == [
        "parts.append(x + i if i % 2 == 0 else negated(x))",
        "return -x",
    ]
    assert torch.equal(interpreted(torch.jit.script(negated), x)(x), -x)


class Tally:
    def __init__(self):
        self.count = 0


def tallied(x):
    return x + Tally().count


def test_torchscript_that_a_trace_would_get_wrong_is_refused(inputs):
    with pytest.raises(ExplorerError, match=r"(?s)TorchScript class.*Tally\(\)"):
        interpreted(torch.jit.script(tallied), inputs[0])
    hooked = torch.jit.trace(Add(), inputs)
    hooked.register_forward_hook(lambda module, args, result: -result)
    with pytest.raises(ExplorerError, match="forward hooks"):
        interpreted(hooked, *inputs)


def test_dynamic_sizes_become_nodes():
    def function(x):
        return x.reshape(x.shape[0] * 2, 2)[x.shape[0] // 2 :], x[x > 0], x.shape[0]

    lowered = interpreted(function, explorer.dynamic(torch.randn(3, 4), 0))
    x = torch.randn(6, 4)
    torch.testing.assert_close(lowered(x), function(x))


def test_draws_and_writes_to_inputs():
    def function(x):
        return nn.functional.dropout(x.add_(1), 0.5)

    lowered, x, y = interpreted(function, torch.ones(8)), torch.ones(8), torch.ones(8)
    torch.manual_seed(1)
    expected = function(x)
    torch.manual_seed(1)
    assert torch.equal(lowered(y), expected) and torch.equal(x, y)


def test_guards_hold_whatever_the_backend_does():
    lowered = interpreted(lambda x: x.add_(1) if x.sum() > 0 else x, torch.ones(2))
    assert lowered(torch.ones(2)).tolist() == [2, 2]
    x = -torch.ones(2)
    with pytest.raises(GuardError, match=r"x.sum\(\) > 0"):
        lowered(x)
    assert x.tolist() == [-1, -1]
    with pytest.raises(GuardError, match=r"expected f32\[2\]"):
        lowered(torch.ones(3))


def test_a_module_that_changes_its_state_is_refused():
    with pytest.raises(ExplorerError, match=r"(?s)writes to .*\.eval\(\)"):
        interpreted(nn.BatchNorm1d(2), torch.randn(3, 2))


def test_a_lowered_module_is_one_op_of_a_traced_model(inputs):
    lowered = explorer.to_backend(DEMO, Nested(), spec(*inputs))
    program = explorer.trace(lambda x, h: lowered(x.cos(), h).relu(), *inputs).compile("vmvx")
    assert program.fallbacks == {f"python.{DEMO}": 1}
    x, h = torch.randn(3), torch.randn(3)
    torch.testing.assert_close(program(x, h), Nested()(x.cos(), h).relu())


def test_the_manuals_backend_fits_in_one_cell_and_works():
    page = (Path(__file__).parents[3] / "docs" / "backends.md").read_text()
    (cell,) = (x for x in re.findall(r"(?s)```python\n(.*?)```", page) if "register_backend(" in x)
    assert len(cell.splitlines()) <= 40
    exec(cell, scope := {"explorer": explorer, "torch": torch})
    torch.testing.assert_close(scope["lowered"](scope["x"] - 1), scope["model"](scope["x"] - 1))
    with pytest.raises(ExplorerError, match=r"(?s)aten::mul.*return x \* x"):
        explorer.to_backend("numpy", Square(), spec(torch.ones(2)))


def test_the_listing_links_instructions_to_recorded_ops(inputs):
    lowered = explorer.to_backend(DEMO, Nested(), spec(*inputs))
    text, ops = lowered.blob_text("forward"), lowered.computations["forward"].graph.ops
    assert "".join(text.lines) == lowered.blobs["forward"]
    assert [ops[handle].source.module for (handle,) in text.handles] == [
        *["add"] * 2, *["tail.0"] * 3, *[""] * 2
    ]  # fmt: skip
    lowered._blobs["forward"] = b"\0\xff"
    text = lowered.blob_text("forward")
    assert (text.lines, text.handles) == (["000000  00 ff"], [()])


def with_handle(handle):
    error = ValueError("too large")
    error.debug_handle = handle
    return error


@pytest.mark.parametrize(
    "blame", [with_handle, lambda h: ValueError(f"too large <debug_handle>{h}")]
)
@pytest.mark.parametrize("when", ["compile", "run"])
def test_a_failure_is_reported_at_the_line_of_its_handle(inputs, blame, when):
    def preprocess(graphs, generate_debug_handles):
        handles = generate_debug_handles(graphs["forward"])
        handle = next(handles[node] for node in graphs["forward"] if node.kind == "aten::sub")
        if when == "compile":
            raise blame(handle)
        return {"forward": json.dumps(handle)}

    def execute(blob, tensors):
        raise blame(json.loads(blob))

    explorer.register_backend("failing", preprocess, execute)
    with pytest.raises(ExplorerError, match=rf"(?s){when} forward.*too large.*alpha=2") as caught:
        explorer.to_backend("failing", Nested(), spec(*inputs))(*inputs)
    assert (caught.value.debug_handle, caught.value.source.module) == (4, "tail.0")
    assert isinstance(caught.value.__cause__, ValueError)


@pytest.mark.parametrize(
    ("blobs", "result", "message"),
    [
        ("blob", None, "must return a dict"),
        ({"forward": 1}, None, "returned {'forward': 'int'}"),
        ({"forward": ""}, None, "returned 0 values"),
        ({"forward": ""}, "text", "returned str for aten::add"),
        ({"forward": ""}, torch.ones(4), r"returned f32\[4\] for aten::add"),
    ],
)
def test_a_backend_that_breaks_the_contract_is_told_how(inputs, blobs, result, message):
    explorer.register_backend("broken", lambda graphs, handles: blobs, lambda blob, x: result)
    with pytest.raises(ExplorerError, match=message):
        explorer.to_backend("broken", Add(), spec(*inputs))(*inputs)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("backend_with_compiler", {"forward": ()}, f"Did you mean '{DEMO}'"),
        (DEMO, {}, "at least one method"),
        (DEMO, {"forward": {"": ""}}, "needs example inputs"),
        (DEMO, {"bot": ()}, "no method 'bot'. Its methods are: forward, both"),
        (DEMO, {"blobs": ()}, "cannot have a method 'blobs'"),
    ],
)
def test_a_bad_request_is_refused(name, given, message):
    with pytest.raises(ExplorerError, match=message):
        explorer.to_backend(name, Nested(), given)
