"""Each lesson runs once. Its outputs bear out its prose, and its check tells right from wrong."""

import math
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

WIDGET = "application/vnd.jupyter.widget-view+json"
HAS_VULKAN = not os.environ.get(
    "VK_LOADER_DRIVERS_DISABLE"
)  # `make lessons-without-vulkan` sets it
WITHOUT_TRANSFORMERS = """
import sys, torch, explorer
ids = torch.tensor([[101, 102, 0]])
output = explorer.load("minilm")(input_ids=ids, token_type_ids=0 * ids, attention_mask=ids.sign())
assert output.last_hidden_state.shape == (1, 3, 384) and "transformers" not in sys.modules
"""


def assert_the_check_works(lesson, part="", **mistakes):
    """`mistakes` has wrong answers, each under a word of the hint that it should get. An answer
    may be a pair, which is a replacement in the solution."""
    solution = lesson.solution_of(part)
    for word, answer in mistakes.items():
        answer = answer if isinstance(answer, str) else solution.replace(*answer)
        verdict = lesson.verdict_on(answer, part)
        assert verdict.startswith("AssertionError") and word in verdict, verdict
    verdict = lesson.verdict_on(solution, part)
    assert is_correct(verdict), verdict
    return verdict


def is_correct(verdict):
    return any(line.startswith("Correct.") for line in verdict.splitlines())


def stored(name, function, *inputs):
    """An answer that returns one result, whatever it is given."""
    return f"kept = {function}({', '.join(inputs)})\ndef {name}(*_): return kept"


def ops_by_dispatch(lesson, program):
    names = "[op.name.split('.')[1] for op in dispatch.ops]"
    return lesson.value(f"[{names} for dispatch in {program}.dispatches]")


def outcomes(history):
    return re.findall(r"^ *([\d–]+) +(compiled|cache hit)", history, re.M)


def numbers(text):
    return [float(x) for x in re.findall(r"-?\d+\.\d+(?:e[-+]\d+)?", text)]


def test_01_first_look(attend):
    lesson = attend("01-first-look")
    assert lesson.shown("explore", WIDGET)
    assert "%stem.weight: " in lesson.text("trace")
    assert "// In[1]:13 in block.conv" in lesson.text("trace")
    assert "%templates: " in lesson.value("computation.to_string()")
    assert {"templates", "2×8×8×8"} <= set(lesson.labels("draw"))
    assert bool(re.search(r"^cpu .*^vulkan ", lesson.text("devices"), re.M | re.S)) == HAS_VULKAN
    compiled, eager = map(numbers, lesson.text("run").splitlines())
    assert len(eager) == 4 and compiled == pytest.approx(eager, abs=1e-6)
    assert lesson.text("vulkan").startswith("vulkan matches eager" if HAS_VULKAN else "Not run")
    (adding,) = (ops for ops in ops_by_dispatch(lesson, "program") if "add" in ops)
    assert adding[-3:] == ["add", "relu", "mean"]
    assert len(re.findall(r"memcpy +convolution", lesson.text("dispatches"))) == 2
    assert {x.suffix for x in lesson.folder.glob("exports/net.*")} == {".svg", ".png", ".pdf"}
    assert_the_check_works(
        lesson,
        bias="block = computation",
        names="block = explorer.trace(model.block, torch.randn(2, 8, 8, 8))",
        stem=lesson.solution.replace("8, 8, 8", "8, 16, 16"),
    )


def test_02_laziness(attend):
    lesson = attend("02-laziness")
    assert "after 0 executions" in lesson.text("pending")
    sections = re.findall(r"^([A-Z][\w/ ]+):", lesson.text("step").replace("Output: ", ""), re.M)
    assert len(sections) == 5 and "Alias Mapping" in sections[3]
    assert "Output: 1 -> Input param: 0" in lesson.text("step")
    hit, compiled = "cache hit", "compiled"
    assert outcomes(lesson.text("cache")) == [("1", compiled), ("2", compiled), ("3–6", hit)]
    assert [x for _, x in outcomes(lesson.text("recompiles"))] == [hit, compiled, hit]
    assert "f32[4] → f32[5]" in lesson.text("recompiles")
    assert re.findall(r"(read|mark_step) at In\[\d+\]:(\d+)", lesson.text("cuts")) == [
        ("read", "3"),
        ("mark_step", "12"),
    ]
    assert_the_check_works(
        lesson,
        cuts="clip_without_a_cut = clip",
        wrong="def clip_without_a_cut(v): return v / v.norm()",
    )
    other_solution = "def clip_without_a_cut(v): return v / v.norm().clamp(min=1)"
    assert lesson.verdict_on(other_solution) == "Correct."


def test_03_reading_mlir(attend):
    lesson = attend("03-reading-mlir")
    assert lesson.value("list(program.stages)[:3]") == ["aten", "torch", "linalg"]
    assert re.findall(r"torch\.aten\.(\w+)", lesson.text("torch")) == ["mm", "add", "_softmax"]
    five = ["maximumf", "subf", "exp", "addf", "divf"]
    assert [x for x in lesson.labels("decomposition") if x in five][-5:] == five

    def generics(id):
        maps = dict(re.findall(r"(#map\d*) = affine_map<.* -> (\(.*\))>", lesson.text(id)))
        found = re.findall(
            r"indexing_maps = \[(.*?)\], iterator_types = \[(.*?)\]", lesson.text(id)
        )
        return [([maps[x] for x in used.split(", ")], loops.count('"p')) for used, loops in found]

    assert generics("add") == [(["(d0, d1)", "(d1)", "(d0, d1)"], 2)]
    assert generics("matmul") == [
        (["()", "(d0, d1)"], 2),
        (["(d0, d2)", "(d2, d1)", "(d0, d1)"], 2),
    ]
    assert [parallel_loops for _, parallel_loops in generics("softmax")] == [1, 2, 2, 1, 2]
    assert_the_check_works(lesson, something=lesson.solution.replace("(j, k)", "(k, j)"))


def test_04_passes_by_hand(attend):
    lesson = attend("04-passes-by-hand")
    assert lesson.value("str(linalg)").count("= linalg.generic") == 2
    buffers = lesson.value("str(buffers)")
    assert buffers.count("linalg.generic") == 2 and "memref.alloc" in buffers
    assert "= linalg.generic" not in buffers and "tensor<" not in buffers
    assert "@@" in lesson.shown("buffers", "text/html")
    _, first, second = lesson.text("loops").split("scf.for")
    assert re.search(r"memref.store %\d+, %alloc", first) and "memref.load %alloc" in second
    assert "scf." not in lesson.text("branches")
    assert re.search(r"\^bb1\((%\d+): index\).*\n.*arith.cmpi slt, \1,", lesson.text("branches"))
    counts = lesson.value("llvm.op_counts")
    assert all(name.startswith("llvm.") for name in counts)
    assert counts["llvm.fmul"] == counts["llvm.fadd"] == 1
    assert lesson.text("run").startswith("mlir-jit matches eager")
    assert lesson.shown("playground", WIDGET)
    mlir = lesson.cells["playground"].source.partition("\n")[2]
    assert lesson.value(f"explorer.open_mlir({mlir!r}).apply('cse').op_counts['arith.mulf']") == 1
    too_late = "passes = [BUFFERIZE, 'linalg-fuse-elementwise-ops', 'convert-linalg-to-loops']"
    assert_the_check_works(lesson, loops=too_late)


def test_05_fusion_and_memory(attend):
    lesson = attend("05-fusion-and-memory")
    moved = [x for x in lesson.labels("eager") if re.fullmatch(r"\d+ MB", x)]
    assert sum(int(x.split()[0]) for x in moved) == 40
    assert lesson.text("op-by-op").startswith("4 executions")
    assert ops_by_dispatch(lesson, "program") == [["mul", "add", "relu", "mul"]]
    assert lesson.value("(program.dispatches[0].bytes, program.dispatches.peak_bytes)") == (8e6, 0)
    assert "in eager PyTorch" in lesson.text("time")
    assert ops_by_dispatch(lesson, "layers") == [["addmm", "relu"]] * 3 + [["addmm"]]
    assert "kernel 3" in lesson.labels("network")
    lifetimes = lesson.value("[(x.bytes, x.first, x.last) for x in layers.dispatches.buffers]")
    assert lifetimes == [(40_000, 0, 1), (60_000, 1, 2), (40_000, 2, 3)]
    assert "allocates 100 kB" in lesson.text("buffers")
    assert f"{2**20:,} bytes" in lesson.text("attention")
    assert_the_check_works(
        lesson,
        needs="small_attention = attention",
        new=stored("small_attention", "attention", "q", "k", "v"),
        differs="def small_attention(q, k, v): return q @ (v.T @ k)",
    )


def test_06_one_matmul(attend):
    lesson = attend("06-one-matmul")
    cpu, vulkan = lesson.value("[x.dispatches[0].workgroup_size for x in (cpu, vulkan)]")
    assert math.prod(cpu) == 1 and math.prod(vulkan) >= 32
    assert lesson.value("len(cpu.stages['llvm'].passes())") >= 24
    outer, *inner, matmul = lesson.text("tiles").splitlines()
    assert "scf.forall" in outer and inner and all("scf.for " in line for line in inner)
    assert "linalg.matmul" in matmul and "256" not in matmul
    assert re.fullmatch(r".*vector\.contract.* into vector<.*\n", lesson.text("contract"))
    assert len(re.findall(r"call <\d+ x float> @llvm.fmuladd", lesson.text("vectors"))) == 3
    assert all(x in lesson.text("threads") for x in ("WorkgroupId", "LocalInvocationId"))
    assert (
        re.findall(r"warm on (\w+)", lesson.text("profile")) == ["cpu", "vulkan"][: 1 + HAS_VULKAN]
    )
    assert ("Not run" in lesson.text("profile")) != HAS_VULKAN
    assert re.findall(r"of (\S+) takes", lesson.text("own-tile")) == ["1×1", "4×16"]
    assert lesson.text("intensity").splitlines() == [
        " 42.7 FLOPs a byte: matrix = a @ b",
        "  0.5 FLOPs a byte: column = a @ vector",
    ]
    assert "Roofline on cpu" in lesson.labels("roofline")
    assert_the_check_works(lesson, larger="batch = 127", smaller="batch = 129")


def test_07_training_step(attend):
    lesson = attend("07-training-step")
    labels = lesson.labels("phases")
    assert {"Forward", "Backward", "Optimizer"} <= set(labels) and labels.count("Tanh") >= 3
    assert lesson.cells["step"].source.splitlines()[14].strip() == "x = torch.tanh(x)"
    assert re.fullmatch(
        r".* (%\d+) : .*aten::tanh\(.*\n.*aten::tanh_backward\(%\d+, \1\).*\n", lesson.text("tanh")
    )
    assert ops_by_dispatch(lesson, "program").count(["mm", "add"]) == 2
    temporaries = lesson.value("[tuple(x.type.shape) for x in program.dispatches.buffers]")
    assert (64, 16) in temporaries and not {(16, 2), (1, 16)} & set(temporaries)
    losses = numbers(lesson.text("losses"))
    compiled, eager = losses[::2], losses[1::2]
    assert compiled == pytest.approx(eager, abs=2e-5) and compiled[3] < compiled[0] / 2
    assert lesson.shown("loop", WIDGET)
    assert lesson.value("[x.outcome for x in lazy.history()][1:]") == ["cache hit"] * 99
    assert lesson.value("losses[-1] < losses[0] / 2")
    assert_the_check_works(lesson, matmuls="def matmuls(layers): return 3 * layers")


def test_08_numerics(attend):
    lesson = attend("08-numerics")
    assert numbers(lesson.text("order")) == [0, 1]
    assert lesson.text("kernel").startswith("cpu matches")
    assert lesson.value("torch.tensor([88.0, 89.0]).exp().isinf().tolist()") == [False, True]
    assert lesson.value("verification.op.name") == "aten.tanh"
    assert all(x in lesson.text("overflow") for x in ("has nan", "torch.tanh(self.second(x))"))
    assert lesson.labels("overlay").count("inf") == 2
    assert lesson.text("fragile").startswith("cpu matches")
    assert re.search(r"aten.sub.Tensor at In\[\d+\]:3 is the first", lesson.text("cancellation"))
    assert "magnifies their rounding" in lesson.text("cancellation")
    assert "So the difference is rounding" in lesson.text("cancellation")
    compiled, eager = numbers(lesson.text("truth"))
    assert 5e-4 < compiled < 5e-2 and 5e-4 < eager < 5e-2
    assert_the_check_works(
        lesson,
        off="stable_standardize = standardize",
        small=stored("stable_standardize", "truth.float"),
        floats="def stable_standardize(x): return standardize(x.double()).float()",
    )
    by_pytorch = "(x - x.mean(1, True)) / (x.var(1, correction=0, keepdim=True) + 1e-12) ** 0.5"
    assert lesson.verdict_on(f"def stable_standardize(x): return {by_pytorch}") == "Correct."


def test_09_escape_hatches(attend):
    lesson = attend("09-escape-hatches")
    assert lesson.value("opaque(x).tolist()") == pytest.approx([2, 12, 36])
    assert "2 compiled segments, 1 op on the host" in lesson.text("segments")
    assert ops_by_dispatch(lesson, "opaque") == [["mul"], ["add"]]
    assert lesson.value("fused(x).tolist()") == pytest.approx([2, 12, 36], rel=1e-5)
    assert ops_by_dispatch(lesson, "fused") == [["mul", "pow", "add"]]
    assert "by a custom kernel" in lesson.labels("kernel")
    cube = "explorer.trace(lambda x: x**3.0, x).compile('cpu', kernels={'aten.pow': CUBE_ROOT})"
    assert lesson.value(f"{cube}(x).tolist()") == pytest.approx([1, 512, 19683])
    assert "v2 = 1\nv3 = v1 + v2 * v0" in lesson.text("blob")
    assert lesson.value("lowered(x).tolist()") == [2, 72, 756]
    assert all(x in lesson.text("refusal") for x in ("aten::tanh", "line 2, in damped"))
    assert_the_check_works(lesson, eager=lesson.solution.replace("{2} * ", ""))


def test_10_pretrained_transformer(attend):
    lesson = attend("10-pretrained-transformer")
    assert lesson.value("example['attention_mask'][:, -1].tolist()") == [1, 0]
    assert lesson.text("dynamic").count("[?,?]") == 3 and "[30522,384]" in lesson.text("dynamic")
    batch, length = lesson.value("tuple(other['input_ids'].shape)")
    assert batch != 2 and length > lesson.value("example['input_ids'].shape[1]")
    assert lesson.text("compile").startswith(f"torch.Size([{batch}, {length}, 384])\ncpu matches")
    assert lesson.text("guard").startswith("torch.Size([1, ") and "512" in lesson.text("guard")
    assert lesson.value("len(program.stages['aten'].ops)") >= 200
    labels = {x.strip() for x in lesson.labels("slide")}
    assert {"BertLayer ×6", "BertSelfAttention", "12 heads, masked"} <= labels
    exports = lesson.folder / "exports"
    assert (exports / "minilm.pdf").read_bytes().startswith(b"%PDF")
    weights = (exports / "minilm" / "weights.safetensors").stat().st_size
    assert weights == pytest.approx(90e6, rel=0.05)
    assert (exports / "minilm.html").stat().st_size < weights / 5
    subprocess.run([sys.executable, "-c", WITHOUT_TRANSFORMERS], cwd=exports, check=True)
    assert_the_check_works(
        lesson,
        shape="def embed(*x): return loaded(**tokenize(*x)).last_hidden_state",
        padding="def embed(*x): return loaded(**tokenize(*x)).last_hidden_state.mean(dim=1)",
    )


def test_11_a_faster_matmul(attend):
    lesson = attend("11-a-faster-matmul")
    assert lesson.text("cache").count("times as fast") == 2
    assert any("128" in label for label in lesson.labels("cache"))
    assert lesson.value("packed.stages['asm'].estimate().share_of_peak") > 0.7
    assert int(re.search(r"(\d+)% of the peak", lesson.text("narrow"))[1]) < 30
    assert_the_check_works(lesson, more="tile_rows = 1", fewer="tile_rows = 64")
    for verdict in (lesson.verdict_on(f"tile_rows = {n}") for n in (2, 3, 4)):
        assert is_correct(verdict) == (int(re.search(r"(\d+)%", verdict)[1]) >= 45), verdict
    lesson.run(
        "def share(name, *tile):\n"
        "    lowered = computation.lower(name, schedule=matmul.tile(*tile, 1).vectorize())\n"
        "    return lowered.stages['asm'].estimate().share_of_peak"
    )
    for name in ("x86-64-avx2", "x86-64-avx512", "aarch64"):
        lesson.run(f"own = computation.lower({name!r}).target.registers")
        tiles = "tile_for(own), (1, own.lanes), (8, own.lanes)"
        wide, one, eight = lesson.value(f"[share({name!r}, *x) for x in ({tiles})]")
        assert wide > 0.7 and one < 0.3 and eight >= 0.45, (name, wide, one, eight)


def test_12_attention(attend):
    lesson = attend("12-attention")
    assert lesson.value("naive.dispatches.peak_bytes") >= 4 * 1024 * 1024 * 4
    assert numbers(lesson.text("online"))[0] < 1e-5
    naive, _, fused, _ = numbers(lesson.text("fused"))[:4]
    assert naive > 100 and fused < 4
    assert "Roofline on cpu" in lesson.labels("fused")
    assert numbers(lesson.text("causal")) == [4, 4, 4, 4, 1, 2, 3, 4]
    assert_the_check_works(
        lesson,
        needs="layer = by_hand",
        differs="layer = scaled_dot_product_attention",
        new=stored("layer", "by_hand", "q", "k", "v"),
    )


def test_13_text_generation(attend):
    lesson = attend("13-text-generation")
    (whole, *_, dense), (step, *_, sparse) = (numbers(lesson.text(x)) for x in ("again", "cache"))
    assert whole > 100 * step and sparse < 1 < 10 < dense
    rows = [line.split() for line in lesson.text("generate").splitlines()[1:]]
    assert [(x == y, int(n)) for x, y, n in rows] == [(True, n) for n in range(256, 260)]
    assert_the_check_works(lesson, Choose="users = 32")
    *too_few, last = (lesson.verdict_on(f"users = {n}") for n in (10, 11, 12))
    assert is_correct(last) and not is_correct(too_few[0])
    assert all(is_correct(x) or (numbers(x)[0] < 4 and "Add more" in x) for x in too_few)


def test_14_fewer_bits(attend):
    lesson = attend("14-fewer-bits")
    sizes, _, errors = zip(
        *(numbers(lesson.text(x)) for x in ("layer", "bf16", "int8")), strict=True
    )
    assert sizes == pytest.approx([33.6, 16.8, 8.4], abs=0.1)
    assert errors[0] < 0.01 < errors[1] < 1 and errors[2] > 100
    assert lesson.value("len(lowered.dispatches)") == 1
    assert lesson.value("levels[1].unique().tolist()") == [-1, 0, 1]
    assert_the_check_works(
        lesson,
        coarse="def quantized(x): return x @ levels.float().T * scale",
        moves="def quantized(x): return x @ halved.float().T",
        overflow=("weight.abs().amax(dim=1)", "weight[1:].abs().max().expand(4096)"),
        rows="kept = x @ weight.T\ndef quantized(x): return kept + 0 * x.sum()",
    )


def test_15_five_chips(attend):
    lesson = attend("15-five-chips")
    last = [line.split()[-1] for line in lesson.text("lower").splitlines()[1:]]
    assert last == ["asm", "asm", "asm", "ptx", "amdgpu"]
    sizes = lesson.value("[x.dispatches[0].workgroup_size for x in lowered.values()]")
    assert [math.prod(size) > 1 for size in sizes] == [False, False, False, True, True]
    words = "ymm", ".4s", "vfdiv", ".f32", "v_div_scale"
    lines = lesson.text("instructions").splitlines()[1:]
    assert all(word in line for word, line in zip(words, lines, strict=True))
    assert_the_check_works(lesson, divide="faster = standardize", differs="faster = torch.neg")


def test_16_torch_compile(attend):
    lesson = attend("16-torch-compile")
    hit, compiled = "cache hit", "compiled"
    assert [x for _, x in outcomes(lesson.text("first"))] == [compiled, hit]
    assert [x for _, x in outcomes(lesson.text("guards"))][2:] == [hit, compiled]
    assert "graph break" in lesson.text("breaks") and lesson.shown("explore", WIDGET)
    by_cond = "torch.cond(y.sum() > 1, lambda y: y / y.sum(), lambda y: y * 2, (y,))"
    other = f"def unbroken(x):\n    y = x * x.sigmoid()\n    return {by_cond}"
    assert is_correct(lesson.verdict_on(other))
    assert_the_check_works(
        lesson, graphs="unbroken = limit", differs="def unbroken(x): return gate(x) * 2"
    )


def test_17_first_kernel(attend):
    lesson = attend("17-first-kernel")
    assert lesson.text("run").count("[0.0, 2.0, 4.0,") == 1 + HAS_VULKAN
    in_one_thread = "i = kl.thread_id(0)\n    out[i] = x[7 - i]"
    serial = "for i in range(8 * (kl.thread_id(0) == 0)):\n        out[i] = x[7 - i]"
    assert_the_check_works(lesson, "-1", wrong=("7 - i", "-i"), each=(in_one_thread, serial))
    assert_the_check_works(lesson, "-2", Unwritten=("kl.workgroup_id(0) * 4", "kl.workgroup_id(0)"))
    assert_the_check_works(lesson, "-3", bounds=("i < len(x)", "i <= len(x)"))
    assert_the_check_works(lesson, "-4", bounds=(" and column < x.shape[1]", ""))
    verdict = assert_the_check_works(lesson, wrong=("max(i - 2, 0)", "i - 2"))
    assert ("vulkan" in verdict) == HAS_VULKAN


def test_18_shared_memory(attend):
    lesson = attend("18-shared-memory")
    assert "Missing barrier" in lesson.text("race") and "no problems" in lesson.text("barrier")
    assert "out" in lesson.text("coalescing") and lesson.value("plain_reads") == 2 * 24**3
    inside = "kl.barrier()\n        if i < distance:", "if i < distance:\n            kl.barrier()"
    assert_the_check_works(lesson, "-1", Missing=("kl.barrier()", "pass"), Divergent=inside)
    down_columns = "out[left + i, top + j] = tile[j, i]", "out[left + j, top + i] = tile[i, j]"
    assert_the_check_works(lesson, "-2", Missing=("kl.barrier()", "pass"), column=down_columns)
    assert_the_check_works(
        lesson,
        Missing=("kl.barrier()  # no thread", "pass  #"),
        bounds=(" and start + j < K", ""),
        once="tiled_matmul = plain_matmul",
    )


def test_19_write_a_pass(attend):
    lesson = attend("19-write-a-pass")
    before, after = (
        int(x.replace(",", "")) for x in re.findall(r"(\S+) FLOPs", lesson.text("count"))
    )
    assert (before, after) == pytest.approx((2 * 64**3, 4 * 64**2), rel=0.02)
    assert "cpu matches" in lesson.text("count") and lesson.text("wrong").startswith("cpu matches")
    assert "cancel-root" in lesson.text("caught") and "difference * difference" in lesson.text(
        "caught"
    )
    assert_the_check_works(
        lesson,
        "-1",
        negative="mended = cancel_root",
        positive=("x.abs()", "-x"),
        still=("x.abs()", "(x * x).sqrt()"),
    )
    verdict = assert_the_check_works(
        lesson, differs=("kl.sqrt(total)", "total"), longer=("x.shape[1]", "7")
    )
    assert "fused_normalize" in verdict


def test_20_flash_attention(attend):
    lesson = attend("20-flash-attention")
    assert lesson.text("model").startswith("Finish")
    assert_the_check_works(
        lesson,
        "-1",
        one=("weights @ values", "scores.exp() @ values"),
        several=("total * correction", "total"),
        large=("kl.maximum(largest, kl.max(scores))", "0.0"),
    )
    assert_the_check_works(lesson, later=("<= i", "< i + 2"), earlier=("i + 1, 8", "k.shape[1], 8"))
    said = lesson.run(lesson.cells["model"].source)
    assert re.findall(r"runs 2 times. (\w+) matches", said) == ["cpu", "vulkan"][: 1 + HAS_VULKAN]


def test_every_lesson_is_tested(notebooks):
    tested = [name for name in globals() if re.match(r"test_\d", name)]
    assert tested == [f"test_{name.replace('-', '_')}" for name in notebooks][1:]


def test_a_lesson_has_goals_an_exercise_a_summary_and_a_link_to_the_next(notebooks):
    contents, *lessons = notebooks
    for name, following in zip(lessons, [*lessons[1:], contents], strict=True):
        notebook = notebooks[name]
        cells = {cell.id: cell for cell in notebook.cells}
        assert cells["title"].source.startswith(f"# {int(name[:2])}. "), name
        assert "You will learn to" in cells["title"].source, name
        assert not any(x.get("outputs") or x.get("execution_count") for x in notebook.cells), name
        assert "widgets" not in notebook.metadata, name
        assert cells["solution"].source.startswith("<details>"), name
        assert "Further reading" in notebook.cells[-1].source, name
        assert f"]({following}.ipynb)" in notebook.cells[-1].source, name
        assert f"]({name}.ipynb)" in notebooks[contents].cells[0].source


def test_each_picture_is_used_and_is_what_the_script_draws(notebooks):
    root = Path(__file__).resolve().parents[2]
    drawn = dict(runpy.run_path(str(root / "scripts/course_pictures.py"))["pictures"]())
    assert {x.name: x.read_text("utf-8") for x in root.glob("notebooks/images/*")} == drawn
    prose = "".join(cell.source for each in notebooks.values() for cell in each.cells)
    assert set(re.findall(r"\]\(images/(.*?)\)", prose)) == set(drawn)
