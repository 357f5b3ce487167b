"""Each lesson runs once. Its outputs bear out its prose, and its check tells right from wrong."""

import math
import os
import re
import subprocess
import sys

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


def assert_the_check_works(lesson, **mistakes):
    """`mistakes` has wrong answers, each under a word of the hint that it should get."""
    for word, answer in mistakes.items():
        verdict = lesson.verdict_on(answer)
        assert verdict.startswith("AssertionError") and word in verdict, verdict
    assert lesson.verdict_on(lesson.solution).splitlines()[-1].startswith("Correct.")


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
        edge=lesson.solution.replace("8, 8, 8", "8, 16, 16"),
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
    assert int(lesson.text("attention")) == 2**20
    assert_the_check_works(
        lesson,
        needs="small_attention = attention",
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
    assert_the_check_works(lesson, **{"gives 0.5": "batch = 1"})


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
    assert lesson.text("order") == "(tensor(0.), tensor(1.))\n"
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
    assert int(re.search(r"(\d+)% of the peak", lesson.text("narrow"))[1]) < 25
    assert_the_check_works(lesson, reaches="schedule = blocked.tile(1, 16, 1).vectorize()")


def test_12_attention(attend):
    lesson = attend("12-attention")
    assert lesson.value("naive.dispatches.peak_bytes") >= 4 * 1024 * 1024 * 4
    assert lesson.text("online") == "True\n"
    naive, _, fused, _ = numbers(lesson.text("fused"))[:4]
    assert naive > 100 and fused < 4
    assert "Roofline on cpu" in lesson.labels("fused")
    assert_the_check_works(
        lesson, needs="layer = by_hand", differs="layer = scaled_dot_product_attention"
    )


def test_13_text_generation(attend):
    lesson = attend("13-text-generation")
    (whole, *_, dense), (step, *_, sparse) = (numbers(lesson.text(x)) for x in ("again", "cache"))
    assert whole > 100 * step and sparse < 1 < 10 < dense
    rows = [line.split() for line in lesson.text("generate").splitlines()]
    assert [(x == y, int(n)) for x, y, n in rows] == [(True, n) for n in range(256, 260)]
    assert_the_check_works(lesson, gives="users = 2", Fewer="users = 64")


def test_14_fewer_bits(attend):
    lesson = attend("14-fewer-bits")
    sizes, _, errors = zip(
        *(numbers(lesson.text(x)) for x in ("layer", "bf16", "int8")), strict=True
    )
    assert sizes == pytest.approx([33.6, 16.8, 8.4], abs=0.1)
    assert errors[0] < 0.01 < errors[1] < 1 and errors[2] > 20
    assert "arith.extf" in lesson.text("widening") and lesson.value("len(levels[1].unique())") < 6
    assert_the_check_works(
        lesson,
        coarse="def quantized(x): return x @ levels.float().T * scale",
        moves="def quantized(x): return x @ halved.float().T",
    )


def test_15_five_chips(attend):
    lesson = attend("15-five-chips")
    last = [line.split()[-1] for line in lesson.text("lower").splitlines()]
    assert last == ["asm", "asm", "asm", "ptx", "amdgpu"]
    sizes = lesson.value("[x.dispatches[0].workgroup_size for x in lowered.values()]")
    assert [math.prod(size) > 1 for size in sizes] == [False, False, False, True, True]
    words = "ymm", ".4s", "vfdiv", ".f32", "v_div_scale"
    assert all(x in y for x, y in zip(words, lesson.text("instructions").splitlines(), strict=True))
    assert_the_check_works(lesson, divide="faster = standardize", differs="faster = torch.neg")


def test_16_torch_compile(attend):
    lesson = attend("16-torch-compile")
    hit, compiled = "cache hit", "compiled"
    assert [x for _, x in outcomes(lesson.text("first"))] == [compiled, hit]
    assert [x for _, x in outcomes(lesson.text("guards"))][2:] == [hit, compiled]
    assert "graph break" in lesson.text("breaks") and lesson.shown("explore", WIDGET)
    assert_the_check_works(
        lesson, graphs="unbroken = limit", differs="def unbroken(x): return gate(x) * 2"
    )


def test_every_lesson_is_tested(notebooks):
    tested = [name for name in globals() if re.match(r"test_\d", name)]
    assert tested == [f"test_{name.replace('-', '_')}" for name in notebooks]


def test_lessons_are_stored_without_outputs_and_end_in_an_exercise(notebooks):
    for name, notebook in notebooks.items():
        assert notebook.cells[0].source.startswith(f"# {int(name[:2])}. "), name
        assert not any(x.get("outputs") or x.get("execution_count") for x in notebook.cells), name
        assert "widgets" not in notebook.metadata, name
        assert [x.id for x in notebook.cells[-3:]] == ["exercise", "check", "solution"], name
        assert notebook.cells[-1].source.startswith("<details>"), name
