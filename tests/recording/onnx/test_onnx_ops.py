"""Small ONNX models against ONNX Runtime, with what ONNX's own node tests lack: dynamic sizes,
constant operands, old opsets, control flow and exporters' patterns."""
# ruff: noqa: E501 (ONNX's text is easier to read unwrapped)

import warnings

import numpy
import onnx
import onnxruntime
import pytest
import torch

import explorer
from explorer import ExplorerError, FallbackWarning, GuardError
from explorer.execution.interpreter import evaluate, require_conditions

RNG = numpy.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, "f")


def ints(*values):
    return numpy.array(values, numpy.int64)


def model_of(text, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in weights.items())
    return model


def by_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = (x.name for x in session.get_inputs())
    results = session.run(None, dict(zip(names, map(numpy.asarray, inputs), strict=True)))
    return tuple(map(torch.from_numpy, results))


def in_eager(computation):
    """Runs the recorded ops, which needs no compile."""
    recording, graph = computation.recording, computation.graph

    def run(*inputs):
        given, sizes = recording.signature.match(inputs, {})
        found = dict(zip(graph.inputs, given, strict=False)) | dict(recording.state)
        evaluate(graph.ops, found, sizes)
        require_conditions(graph.conditions, sizes)
        return recording.result_from([found[x] for x in graph.outputs], sizes)

    return run


def assert_agrees(run, model, calls):
    for inputs in calls:
        actual = run(*map(numpy.asarray, inputs))
        actual = actual if isinstance(actual, tuple) else (actual,)
        expected = by_runtime(model, inputs)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def recurrent(op, options, gates, outputs="y, h", extra="", shape="t, n"):
    results = ", ".join(f"float[] {name}" for name in outputs.split(", "))
    model = model_of(
        f"""(float[{shape}, 3] x, int32[{shape[-1]}] lengths) => ({results}) {{
          {outputs} = {op} <hidden_size=4, direction="bidirectional" {options}> (x, w, r, b, lengths {extra})
        }}""",
        w=floats(2, 4 * gates, 3), r=floats(2, 4 * gates, 4), b=floats(2, 8 * gates), p=floats(2, 12),
    )  # fmt: skip
    calls = [[floats(5, 3, 3), numpy.int32([5, 2, 0])], [floats(1, 1, 3), numpy.int32([1])]]
    return model, calls if "n" in shape else calls[:1]


def each_shape(model, *shapes):
    return model, [[floats(*shape)] for shape in shapes]


def image_op(node, opset=17, **weights):
    model = model_of(f"(float[n, 2, h, w] x) => (float[] y) {{ y = {node} }}", opset, **weights)
    return each_shape(model, (1, 2, 7, 8), (2, 2, 4, 5), (1, 2, 3, 3))


ATTENTION = """(float[n, 2, t, 4] q, float[n, 2, t, 4] k, float[n, 1, 1, t] mask) => (float[] y)
  <float root = {2}> {
  keys = Transpose <perm=[0, 1, 3, 2]> (k)  product = MatMul(q, keys)  scaled = Div(product, root)
  masked = Add(scaled, mask)  weights = Softmax <axis=3> (masked)  y = MatMul(weights, k)
}"""
LAYER_NORM_AND_GELU = """(float[n, 12] x) => (float[] y)
  <float two = {2}, float tiny = {1e-5}, float root = {1.41421356}, float one = {1}, float half = {0.5}> {
  mean = ReduceMean <axes=[-1]> (x)  d = Sub(x, mean)  squares = Pow(d, two)
  variance = ReduceMean <axes=[-1]> (squares)  padded = Add(variance, tiny)  deviation = Sqrt(padded)
  normal = Div(d, deviation)  scaled = Mul(normal, w)  z = Add(scaled, b)
  inner = Div(z, root)  curve = Erf(inner)  gate = Add(curve, one)  gated = Mul(z, gate)
  y = Mul(gated, half)
}"""
DOUBLING = """(float x, int64 n) => (float y, float[] steps) <bool go = {1}, float ten = {10}> {
  y, steps = Loop(n, go, x) <body = b (int64 i, bool c, float v) => (bool d, float w, float s) {
    w = Add(v, v)  d = Less(w, ten)  s = Identity(v) }> }"""
ONE, MASKED = numpy.float32(1), numpy.float32([[[[0, -numpy.inf, 0]]], [[[-numpy.inf] * 3]]])

# A model, its calls, and the ops that it leaves to the host.
CASES = {
    "shape chain": each_shape(
        model_of("""(float[n, t, 6] x) => (float[] y, float[] z)
          <int64 one = {1}, int64[1] first = {0}, int64[2] heads = {-1, 3}> {
          shape = Shape(x)  t = Gather(shape, one)  length = Unsqueeze(t, first)
          batch = Shape <end=1> (x)  new = Concat <axis=0> (batch, length, heads)  y = Reshape(x, new)
          count = Cast <to=1> (t)  z = Div(x, count) }"""),
        (2, 5, 6), (1, 1, 6),
    ),
    "halved size": each_shape(
        model_of("""(float[n] x) => (float[] y) <float[1] half = {0.5}, int64[1] start = {0}> {
          n = Shape(x)  real = Cast <to=1> (n)  halved = Mul(real, half)  up = Ceil(halved)
          end = Cast <to=7> (up)  y = Slice(x, start, end) }"""),
        (7,), (4,), (1,),
    ),
    "slices": each_shape(
        model_of("""(float[n] x) => (float[] a, float[] b, float[] c) <int64[1] zero = {0},
          int64[1] four = {4}, int64[1] back = {-3}, int64[1] end = {9223372036854775807},
          int64[1] last = {-1}, int64[1] before = {-9223372036854775807}, int64[1] step = {-2}> {
          a = Slice(x, zero, four)  b = Slice(x, back, end)  c = Slice(x, last, before, zero, step) }"""),
        (7,), (4,), (2,), (1,),
    ),
    "broadcast": (
        model_of("(float[a, 3] x, float[b, 3] m) => (float[] y) { y = Sub(x, m) }"),
        [[floats(a, 3), floats(b, 3)] for a, b in ((4, 1), (1, 4), (2, 2))],
    ),
    "cache": (
        model_of("""(float[n, past] old, float[n, t] new, float[n, total] mask) => (float[] y) {
          all = Concat <axis=1> (old, new)  y = Mul(all, mask) }"""),
        [[floats(2, a), floats(2, b), floats(2, a + b)] for a, b in ((3, 1), (1, 4))],
    ),
    "open channels": each_shape(
        model_of(
            """(float[n, c, h, w] x) => (float[] y) <int64[3] flat = {0, 4, -1}> {
              patches = Conv <strides=[4, 4]> (x, k)  rows = Reshape(patches, flat)  y = Add(rows, p) }""",
            k=floats(4, 3, 4, 4), p=floats(4, 9),
        ),
        (2, 3, 12, 12), (1, 3, 13, 14),
    ),
    "same padding": image_op('Conv <auto_pad="SAME_LOWER", strides=[2, 2]> (x, k)', k=floats(3, 2, 3, 2)),
    "uneven max pool": image_op("MaxPool <kernel_shape=[3, 3], strides=[2, 2], pads=[0, 0, 1, 1], ceil_mode=1> (x)"),
    "uneven average pool": image_op("AveragePool <kernel_shape=[3, 2], strides=[2, 2], pads=[0, 1, 1, 0]> (x)"),
    "transposed": image_op("ConvTranspose <strides=[2, 3], pads=[0, 1, 1, 0]> (x, k, b)", k=floats(2, 3, 3, 3), b=floats(3)),
    "linear resize": image_op('Resize <mode="linear"> (x, , s)', s=numpy.float32([1, 1, 1.5, 0.75])),
    "cubic resize": image_op('Resize <mode="cubic", exclude_outside=1> (x, , s)', s=numpy.float32([1, 1, 2.5, 0.75])),
    "upsample of opset 9": image_op("Upsample(x, s)", 9, s=numpy.float32([1, 1, 2, 3])),
    "softmax of opset 11": image_op("Softmax(x)", 11),
    "reflection": image_op('Pad <mode="reflect"> (x, p)', p=ints(0, 0, 2, 1, 0, 0, 0, 2)),
    "attributes of opset 9": each_shape(
        model_of("""(float[n, 4] x) => (float[] y, int64[] at) {
          a = Slice <starts=[1], ends=[4], axes=[1]> (x)  b = Pad <pads=[0, 1, 0, 0], value=2.0> (a)
          c = Clip <min=-0.5, max=1.0> (b)  d = Unsqueeze <axes=[0]> (c)  y, at = TopK <k=3> (d) }""", 9),
        (3, 4), (1, 4),
    ),
    "lstm": recurrent("LSTM", ", clip=2.0", 4, "y, h, c", ", , , p"),
    "lstm of a fixed batch": recurrent("LSTM", "", 4, "y, h, c", shape="5, 3"),
    "gru": recurrent("GRU", ", linear_before_reset=1", 3),
    "rnn": recurrent("RNN", ', activations=["Relu", "LeakyRelu"], activation_alpha=[0.3]', 1),
    "attention": (
        model_of(ATTENTION, 11),
        [[floats(2, 2, 3, 4), floats(2, 2, 3, 4), MASKED], [*floats(2, 1, 2, 1, 4), floats(1, 1, 1, 1)]],
    ),
    "layer norm and gelu": each_shape(model_of(LAYER_NORM_AND_GELU, 11, w=floats(12), b=floats(12)), (3, 12)),
    "early exit": (
        model_of(DOUBLING.replace(", float[] steps", "").replace("y, steps", "y").replace(", float s)", ")")),
        [[ONE, n] for n in (9, 2, 0)],
    ),
    "early exit with outputs": (model_of(DOUBLING), [[ONE, n] for n in (9, 2)], {"onnx.Loop"}),
    "loop over rows": each_shape(
        model_of("""(float[n, 2] x) => (float[] last, float[] sums) <bool go = {1}, float[2] start = {0, 0}> {
          rows = Shape <end=1> (x)  count = Squeeze(rows)
          last, sums = Loop(count, go, start) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w, float[2] s) {
            row = Gather(x, i)  w = Add(v, row)  d = Identity(c)  s = Identity(w) }> }"""),
        (5, 2), (1, 2),
    ),
    "growing loop": (
        model_of("""(float[m] x, int64 n) => (float[] y) <bool go = {1}> {
          y = Loop(n, go, x) <body = b (int64 i, bool c, float[a] v) => (bool d, float[b] w) {
            w = Concat <axis=0> (v, x)  d = Identity(c) }> }"""),
        [[floats(2), 3], [floats(3), 0]],
        {"onnx.Loop"},
    ),
    "unlike branches": (
        model_of("""(float[n] x, bool flag) => (float[] z) { y = If(flag) <
          then_branch = a () => (float[] p) { p = Concat <axis=0> (x, x) },
          else_branch = b () => (float[] q) { q = Neg(x) }>  z = Exp(y) }"""),
        [[floats(3), flag] for flag in (True, False)],
        {"onnx.If"},
    ),
    "table of positions": each_shape(
        model_of("""(float[n, t, 4] x) => (float[] y) <int64[1] zero = {0}, int64[1] one = {1}, float scale = {0.5}> {
          t = Shape <start=1, end=2> (x)  rows = Slice(table, zero, t, one)
          positions = DequantizeLinear(rows, scale)  y = Add(x, positions) }""",
          table=RNG.integers(0, 256, (1, 512, 4), numpy.uint8)),
        (2, 3, 4), (1, 1, 4),
    ),
    "branch on a size": each_shape(
        model_of("""(float[n] x) => (float[] y) <int64 two = {2}> { n = Size(x)  long = Greater(n, two)
          y = If(long) <then_branch = a () => (float[] p) { p = Exp(x) },
                        else_branch = b () => (float[] q) { q = Neg(x) }> }"""),
        (3,), (2,),
    ),
    "masked update": (
        *each_shape(
            model_of("""(float[n] x) => (float[] y) <float least = {-1}> { mask = Greater(x, least)
              a = NonZero(mask)  read = Transpose(a)  picked = GatherND(x, read)  new = Exp(picked)
              b = NonZero(mask)  written = Transpose(b)  y = ScatterND(x, written, new) }"""),
            (9,), (4,),
        ),
        {"onnx.NonZero"},
    ),
    "detections, many or none": (
        model_of("""(float[n, 4] boxes, float[n] scores) => (float[] y) <float[1] least = {0.5},
          int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[2] front = {0, 1}, int64[1] all = {99}> {
          b = Unsqueeze(boxes, zero)  s = Unsqueeze(scores, front)  kept = NonMaxSuppression(b, s, all, least, least)
          column = Gather <axis=1> (kept, two)  rows = Squeeze(column, one)
          best = Slice(rows, zero, two)  y = Gather(boxes, best) }"""),
        [[numpy.float32([[n, n, n + 1, n + 1] for n in range(4)]), numpy.float32(scores)]
         for scores in ([0.9, 0.6, 0.7, 0.8], [0, 0, 0.7, 0], [0, 0, 0, 0])],
        {"onnx.NonMaxSuppression"},
    ),
    "range of a length": (
        model_of("""(int64[n] lengths) => (bool[] y, float[] z) <int64 zero = {0}, int64 one = {1},
          int64[1] axis = {1}, int64[1] three = {3}> {
          longest = ReduceMax <keepdims=0> (lengths)  steps = Range(zero, longest, one)
          column = Unsqueeze(lengths, axis)  y = Less(steps, column)
          size = ReduceMax(lengths)  shape = Concat <axis=0> (size, three)
          ones = ConstantOfShape <value=float[1] {1}> (shape)  z = MatMul(ones, w) }""", w=floats(3, 4)),
        [[ints(2, 5, 3)], [ints(1)]],
        {"onnx.Range", "onnx.ConstantOfShape"},
    ),
    "halved size and margins": each_shape(
        model_of(
            """(float[n] x) => (float[] y, float[] z)
              <int64[1] five = {5}, int64[1] two = {2}, int64[1] last = {-2}> {
              size = Shape(x)  rest = Sub(size, five)  half = Div(rest, two)
              y = Slice(x, two, last)  z = Slice(x, half, size) }"""
        ),
        (9,), (20,),
    ),
    "dynamic quantization": each_shape(
        model_of(
            """(float[n, 8] x) => (int32[] y) { q, scale, zero = DynamicQuantizeLinear(x)
              y = MatMulInteger(q, w, zero, w_zero) }""",
            w=RNG.integers(0, 256, (8, 4), numpy.uint8), w_zero=numpy.uint8([3, 200, 0, 128]),
        ),
        (3, 8), (1, 8),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_the_recorded_ops_agree_with_onnx_runtime(name):
    model, calls, *on_host = CASES[name]
    computation = explorer.open_onnx(model)
    assert_agrees(in_eager(computation), model, calls)
    assert {x.name for x in computation.graph.ops if "onnx." in x.name} == set().union(*on_host)


@pytest.mark.filterwarnings("ignore:A dynamic size is 0")
@pytest.mark.long_cases(".", but="shape chain|broadcast|early exit$|masked update|fixed batch")
@pytest.mark.parametrize("name", CASES)
def test_the_compiled_program_agrees_with_onnx_runtime(name):
    model, calls, *on_host = CASES[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        program = explorer.open_onnx(model).compile("cpu")
    assert_agrees(program, model, calls)
    # IREE rejects parts of a loop that has lengths, and in which two sizes are dynamic.
    if name not in ("lstm", "gru", "rnn"):
        assert program.fallbacks.keys() == set().union(*on_host)


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("attention", ["_scaled_dot_product_flash_attention_for_cpu", "amax", "mul", "add"]),
        ("layer norm and gelu", ["native_layer_norm", "gelu"]),
    ],
)
def test_a_layer_that_is_spelled_out_is_recorded_as_one_op(name, layers):
    names = [op.name.split(".")[1] for op in explorer.open_onnx(CASES[name][0]).graph.ops]
    assert [x for x in names if x not in ("permute", "view")] == layers


@pytest.mark.parametrize(
    ("old", "new"),
    [("1.41421356", "1.5"), ("two = {2}", "two = {4}"), ("Sub(x, mean)", "Sub(mean, x)"),
     ("<axes=[-1]> (squares)", "<axes=[0]> (squares)"), ("Mul(z, gate)", "Mul(x, gate)")],
)  # fmt: skip
def test_a_near_miss_is_not_taken_for_a_layer(old, new):
    model = model_of(LAYER_NORM_AND_GELU.replace(old, new), 11, w=floats(12), b=floats(12))
    assert_agrees(in_eager(explorer.open_onnx(model)), *each_shape(model, (3, 12)))


def test_an_index_outside_its_table_raises_with_the_node():
    model = model_of("(int64[2] i) => (float[] y) { y = Gather(table, i) }", table=floats(6, 2))
    program = explorer.open_onnx(model).compile("cpu")
    assert_agrees(program, model, [[ints(-6, 5)]])
    for index in (6, -7):
        with pytest.raises(IndexError, match=r"y = Gather \(table, i\)"):
            program(ints(0, index))


def test_sizes_that_cannot_be_broadcast_are_refused():
    with pytest.raises(GuardError, match=r"y = Sub \(x, m\)"):
        in_eager(explorer.open_onnx(CASES["broadcast"][0]))(floats(4, 3), floats(2, 3))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[2] x) => (float[] y) { y = com.microsoft.Gelu(x) }", "com.microsoft.Gelu is not sup"),
        ("(string[2] x) => (string[] y) { y = Identity(x) }", "type string is not supported"),
        ("(float[] x) => (float[] y) { y = Exp(x) }", "x is a tensor of unknown rank"),
        ("(float[2] x) => (float[] y) { y = Exp(z) }", "nothing computes the value 'z'"),
        ("(float[2] x) => (float[] y) { z = Exp(y)  y = Exp(z) }", "has a cycle"),
        ("(float[2, 3] x) => (float[] y) { y = MatMul(x, x) }", "MatMul.*3 and 2 must be equal"),
    ],
)  # fmt: skip
def test_what_cannot_be_recorded_is_named(text, message):
    with pytest.raises(ExplorerError, match=message):
        explorer.open_onnx(model_of(text))
