"""A user's passes in a compiled program: stages, verification, saving, and each way in."""

import warnings

import pytest
import torch
from oracle import assert_close

import explorer
from explorer import Rewrite, Schedule, lazy

X = torch.linspace(0.1, 1, 12).view(3, 4)
DOUBLE = Rewrite("double", lambda x: x.exp().log(), lambda x: 2 * x)


def model(x):
    y = x.exp().log()
    return (y + 1).relu()


def test_a_rewrite_has_a_diff_and_keeps_its_lines(device):
    rewrite = Rewrite("halves", lambda x: x.exp().log(), lambda x: x.tanh().atanh())
    program = explorer.trace(model, X / 2).compile(device, passes=[rewrite], strict=True)
    assert program.verify(X / 2).ok
    diff = str(program.stages["torch"].passes()["halves"].diff).splitlines()
    assert any(x.startswith("-") and "aten.exp" in x for x in diff)
    line = model.__code__.co_firstlineno + 1
    assert "tanh" in str(program.stages["linalg"].excerpt(line=line))
    assert "tanh" not in str(program.stages["torch"].excerpt(line=line + 1))


def test_verify_names_the_pass_and_the_match_that_is_wrong(tmp_path):
    def two(x):
        y = (x + 1).relu()
        return (y - 1.5).relu() * 2

    right = Rewrite("right", lambda x: x * 2, lambda x: x + x)
    wrong = Rewrite("drop-relu", torch.relu, lambda x: x)
    program = explorer.trace(two, X).compile("cpu", passes=[right, wrong])
    verdict = program.verify(X)
    assert (verdict.ok, verdict.step) == (False, "drop-relu") and "1.5" in verdict.source.code

    program.save(tmp_path / "saved")
    loaded = explorer.load(tmp_path / "saved")
    assert_close(loaded(X), program(X))
    assert "drop-relu" in loaded.verify(X).step
    with pytest.raises(explorer.ExplorerError, match="holds no Python code"):
        loaded.values(X)


def test_an_edited_rewrite_does_not_get_the_old_plan():
    scale, computation = [2], explorer.trace(model, X)
    rewrite = Rewrite("double", lambda x: x.exp().log(), lambda x: scale[0] * x)
    first = computation.compile("cpu", passes=rewrite)
    scale[0] = 3
    second, plain = computation.compile("cpu", passes=rewrite), computation.compile("cpu")
    assert_close([first(X), second(X), plain(X)], [2 * X + 1, 3 * X + 1, X + 1])


def test_a_miss_is_a_warning_a_note_and_under_strict_an_error():
    computation, rewrite = explorer.trace(model, X), Rewrite("r", torch.cos, torch.sin)
    with pytest.warns(UserWarning, match="The rewrite 'r' matches nothing") as caught:
        lowered = computation.lower("cpu", passes=[rewrite])
    assert caught[0].filename == __file__
    assert "matches nothing" in str(lowered.stages["torch"].passes())
    with pytest.raises(explorer.CompileError, match="matches nothing"):
        computation.lower("cpu", passes=[rewrite], strict=True)


def test_a_rewrite_keeps_sizes_dynamic():
    linear = torch.nn.Linear(4, 4)

    def pooled(x):
        return linear(x).relu().mean(1)

    computation = explorer.trace(pooled, explorer.dynamic(torch.randn(2, 5, 4), 0, 1))
    passes = [
        Rewrite("mean", lambda x: x.mean(1), lambda x: x.sum(1) / x.shape[1]),
        Rewrite("clamp", lambda x, w, b: (x @ w + b).relu(), lambda x, w, b: (x @ w + b).clamp(0)),
        Rewrite("long", lambda x: x.sum(1), lambda x: 0 * x[:, 0], lambda x: x.shape[1] > 4),
    ]
    with pytest.warns(UserWarning, match="'long' .* condition depends on whether s1 > 4"):
        program = computation.compile("cpu", passes=passes)
    assert [x.name for x in program.plan.edits] == ["mean", "clamp"]
    for x in (torch.randn(3, 9, 4), torch.randn(1, 1, 4)):
        assert_close(program(x), pooled(x))


def test_a_rewrite_reaches_into_a_branch():
    def branching(x):
        return torch.cond(x.sum() > 0, lambda x: x.exp().log(), lambda x: x.sin(), (x,))

    program = explorer.trace(branching, X).compile("cpu", passes=[DOUBLE])
    assert_close([program(X), program(-X)], [2 * X, (-X).sin()])
    assert program.verify(X).step == "double"


def test_a_write_to_an_input_survives_a_rewrite():
    def in_place(x):
        return x.exp_().log_() + 1

    program, x = explorer.trace(in_place, X.clone()).compile("cpu", passes=[DOUBLE]), X.clone()
    assert_close([program(x), x], [2 * X + 1, 2 * X])


def test_a_result_that_became_an_input_is_still_a_copy():
    cancel = Rewrite("cancel", DOUBLE.pattern, lambda x: x)
    program = explorer.trace(lambda x: x.exp().log(), X).compile("cpu", passes=[cancel])
    result = program(x := X.clone()).add_(1)
    assert_close([result, x], [X + 1, X])


def test_a_fallback_in_a_replacement_is_named():
    rewrite = Rewrite("r", lambda x: x.exp().log(), lambda x: torch.linalg.matrix_exp(x) + 1)
    with pytest.raises(explorer.CompileError, match=r"replaced it with aten\.linalg_matrix_exp"):
        explorer.trace(model, X[:, :3]).lower("cpu", passes=[rewrite], strict=True)


def test_kernels_and_schedules_apply_to_what_a_rewrite_made():
    rewrite = Rewrite("r", lambda x: x.exp().log(), lambda x: x.sin())
    computation, kernels = explorer.trace(model, X), {"aten.sin": lambda x: 5 * x}
    with warnings.catch_warnings(action="error"):
        assert_close(computation.compile("cpu", passes=rewrite, kernels=kernels)(X), 5 * X + 1)
    program = computation.compile("mlir-jit", passes=rewrite, schedule=Schedule().tile(1, 2))
    assert_close(program(X), X.sin() + 1)


def test_torch_compile_takes_passes_for_both_directions():
    torch.compiler.reset()
    x = X.clone().requires_grad_()
    with warnings.catch_warnings(action="error", category=UserWarning):  # the backward graph misses
        y = torch.compile(model, backend="explorer", options={"passes": [DOUBLE]})(x)
        y.sum().backward()
    assert_close([y, x.grad], [2 * X + 1, torch.ones(3, 4)])

    broken = Rewrite("broken", torch.exp, lambda x: x.sum())
    with pytest.raises(explorer.PassError, match="'broken'"):
        torch.compile(model, backend="explorer", options={"passes": [broken]})(X)


def test_torch_compile_takes_a_schedule_and_flags():
    torch.compiler.reset()
    schedules, flags = (
        [Schedule("mm").tile(2, 2, 0), Schedule("conv").tile(1)],
        "--iree-opt-level=O1",
    )
    options = {"schedule": schedules, "flags": flags}
    with pytest.warns(UserWarning, match="picks nothing") as caught:
        assert_close(torch.compile(torch.mm, backend="explorer", options=options)(X, X.T), X @ X.T)
    plan = explorer.dynamo.get_latest_computation().ran_as.plan
    assert len(caught) == 1 and plan.target.user_flags == (flags,)
    assert any(True for x in plan.compiled for _ in x.binary.compilation.steps())


def test_the_lazy_device_takes_passes_a_schedule_and_flags(lazy_cpu):
    schedule, flags = Schedule("mm").tile(2, 2, 0), ["--iree-opt-level=O1"]
    lazy.initialize("cpu", passes=[DOUBLE], schedule=schedule, flags=flags)
    x = X.to("lazy")
    assert_close((model(x) @ x.T).cpu(), (2 * X + 1) @ X.T)
    plan = lazy.get_latest_computation().ran_as.plan
    assert plan.target.user_flags == tuple(flags)
    assert any(True for x in plan.compiled for _ in x.binary.compilation.steps())

    lazy.initialize("cpu", passes=[Rewrite("double", DOUBLE.pattern, lambda x: 3 * x)])
    assert_close((model(x) @ x.T).cpu(), (3 * X + 1) @ X.T)
