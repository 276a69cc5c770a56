"""Users' definitions are read as parts, and the parts compute what NumPy does."""

import operator
import pickle

import numpy as np
import pytest
import recognised
import tvm
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from tvm import relax, te, tirx, topi
from tvm.script import tirx as T

import tilescout as ts
from tilescout.ir.expression import Position, evaluate
from tilescout.ops.recognise.indices import Index

CASES = {}


def case(*shapes, parts=1, dtype="float32", ops=()):
    """The function gives TE tensors from placeholders, and a function that gives the same from float64 arrays."""

    def register(function):
        CASES[function.__name__] = (function, shapes, dtype, parts, ops)

    return register


def normal(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def windows(x, size, stride):
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride]


@case((3, 4, 20), ops=["exp_nonpositive"])
def softmax(x):
    return topi.nn.softmax(x), lambda x: special.softmax(x, -1)


@case((2, 9, 11), dtype="float16", ops=["exp_nonpositive"])
def softmax_along_a_middle_axis(x):
    return topi.nn.softmax(x, 1), lambda x: special.softmax(x, 1)


@case((5, 19))
def log_softmax(x):
    return topi.nn.log_softmax(x), lambda x: special.log_softmax(x, -1)


@case((3, 4, 6), (4, 6), (4, 6))
def layer_norm_over_two_axes(x, weight, bias):
    return topi.nn.layer_norm(x, weight, bias, [1, 2], 1e-5), lambda x, w, b: normal(x, (1, 2)) * w + b


@case((5, 24), (5, 24), (24,), dtype="float16")
def residual_and_norm(x, residual, weight):
    total = x + residual
    return [total, topi.nn.rms_norm(total, weight, [1], 1e-5)], lambda x, r, w: [x + r, rms(x + r) * w]


@case((5, 24))
def statistics_as_outputs(x):
    mean = topi.sum(x, 1, keepdims=True) / 24
    return [mean, x - mean], lambda x: [x.mean(1, keepdims=True), x - x.mean(1, keepdims=True)]


@case((2, 6, 10), (6,), (6,), parts=2)
def group_norm(x, weight, bias):
    def expected(x, w, b):
        return normal(x.reshape(2, 2, 30), 2).reshape(x.shape) * w[:, None] + b[:, None]

    return topi.nn.group_norm(x, weight, bias, 2, 1, [2], 1e-5), expected


@case((6, 3, 10), parts=2)
def sum_over_axes_that_are_apart(x):
    return topi.sum(x, (0, 2)), lambda x: x.sum((0, 2))


@case((3, 4, 5, 9), parts=2)
def chain_of_reductions(x):
    return topi.prod(topi.min(x, (1, 2)), 0), lambda x: x.min((1, 2)).prod(0)


@case((7, 30), dtype="int8")
def maximum_of_bytes(x):
    return topi.max(x), lambda x: x.max()


@case((9, 9))
def causal_softmax(x):
    masked = te.compute(x.shape, lambda i, j: te.if_then_else(j <= i, x[i, j] + (j - i) * 0.25, -1e30))
    i, j = np.indices((9, 9))
    return topi.nn.softmax(masked), lambda x: special.softmax(np.where(j <= i, x + (j - i) / 4, -np.inf), 1)


@case((2, 5, 16), (5, 16), (5, 16))
def rope_in_halves(x, cos, sin):
    turned = te.compute(x.shape, lambda h, s, d: te.if_then_else(d < 8, -x[h, s, d + 8], x[h, s, d - 8]))
    return x * cos + turned * sin, lambda x, c, s: x * c + np.concatenate([-x[..., 8:], x[..., :8]], -1) * s


@case((3, 12), (20, 3, 37), dtype="float16", parts=2)
def roll_and_transpose(x, y):
    rolled = te.compute(x.shape, lambda i, j: x[i, (j + 7) % 12])
    return [rolled, topi.transpose(y)], lambda x, y: [np.roll(x, -7, 1), y.T]


@case((2, 5, 12))
def rope_in_pairs(x):
    def element(h, s, d):
        angle = s.astype("float32") * te.power(100.0, (d // 2).astype("float32") / -6.0)
        return x[h, s, d] * te.cos(angle) + te.if_then_else(d % 2 == 0, -x[h, s, d + 1], x[h, s, d - 1]) * te.sin(angle)

    turns = np.exp(1j * np.arange(5)[:, None] * 100.0 ** (np.arange(6) / -6))
    return te.compute(x.shape, element), lambda x: (x.view(complex) * turns).view(float)


@case((16, 32, 32), parts=2)
def a_table_of_sines_is_computed_once(x):
    return te.compute(x.shape, lambda h, s, d: x[h, s, d] * te.sin((s + d).astype("float32"))), (
        lambda x: x * np.sin(np.add.outer(range(32), range(32)))
    )


@case((1, 2, 9, 20))
def max_pool(x):
    def expected(x):
        return windows(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-9), 3, 2).max((4, 5))

    return topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "max"), expected


@case((1, 2, 6, 12))
def average_pool_that_does_not_count_its_padding(x):
    def expected(x):
        return np.nanmean(windows(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=np.nan), 3, 1), (4, 5))

    pooled = topi.nn.pool2d(x, (3, 3), (1, 1), (1, 1), (1, 1, 1, 1), "avg", count_include_pad=False)
    return pooled, expected


@case((4, 6), (3, 4))
def reshape_slice_flip_and_concatenate(x, y):
    moved = topi.flip(topi.strided_slice(topi.reshape(x, (6, 4)), [0], [6], [2]), 1)
    joined = topi.concatenate([moved, topi.exp(y)], 1)
    return topi.transpose(joined), lambda x, y: np.concatenate([x.reshape(6, 4)[::2, ::-1], np.exp(y)], 1).T


@case((3, 20), (3, 20), ops=["silu", "gelu", "gelu_tanh", "relu"])
def spelt_activations(x, y):
    def element(*index):
        a, b = x[index] + 1, y[index]
        cubic = 0.5 * b * (1 + te.tanh(0.7978845608 * (b + 0.044715 * te.power(b, 3.0))))
        return a / (1 + te.exp(-a)) + b * (0.5 + te.erf(b * 2**-0.5) * 0.5) + cubic + te.max(a, 0)

    def expected(x, b):
        cubic = 0.5 * b * (1 + np.tanh(0.7978845608 * (b + 0.044715 * b**3)))
        return (x + 1) * special.expit(x + 1) + b * special.ndtr(b) + cubic + np.maximum(x + 1, 0)

    return te.compute(x.shape, element), expected


@case((3, 20), dtype="int32")
def integer_arithmetic(x):
    value = te.compute(x.shape, lambda i, j: x[i, j] // (j - 30) + (x[i, j] % 7 ^ ~j) + tirx.truncdiv(x[i, j], 5))
    j = np.arange(20)
    return value, lambda x: x // (j - 30) + (x.astype(int) % 7 ^ ~j) + np.trunc(x / 5)


def samples(shapes, dtype):
    generator = np.random.default_rng(3)
    return [(generator.uniform(-1, 1, shape) * (100 if "int" in dtype else 2)).astype(dtype) for shape in shapes]


def assert_same(results, expected):
    for result, wanted in zip(results, expected if isinstance(expected, list) else [expected], strict=True):
        tolerance = 4e-3 if result.dtype == np.float16 else 2e-5
        np.testing.assert_allclose(result, wanted, tolerance, tolerance * np.abs(wanted).mean())


def defined(name):
    """The tensors, inputs for them, and the expected outputs."""
    function, shapes, dtype, *_ = CASES[name]
    tensors, inputs = [te.placeholder(shape, dtype) for shape in shapes], samples(shapes, dtype)
    outputs, expected = function(*tensors)
    tensors += outputs if isinstance(outputs, list) else [outputs]
    return tensors, inputs, expected(*(each.astype(float) for each in inputs))


@pytest.mark.parametrize("name", CASES)
def test_a_definition_becomes_rows(name):
    (tensors, inputs, expected), (*_, count, ops) = defined(name), CASES[name]
    parts = recognised.parts_of(tensors)
    assert [part.reason for part in parts] == [""] * count
    assert {*pickle.loads(pickle.dumps(parts))} == {*parts}
    assert {*ops} <= {op for each in parts[-1].workload.statement.outputs for op in each.value.operations}
    for how in (recognised.by_reference, recognised.by_definition, *recognised.ON_TARGETS):
        assert_same(recognised.run(parts, inputs, how), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    try:
        target = ts.target("cuda")
    except ts.TargetError as error:
        pytest.skip(str(error))
    tensors, inputs, expected = defined(name)
    results = ts.build(tensors, target)(*inputs)
    assert_same(results if isinstance(results, tuple) else [results], expected)


def test_an_intermediate_with_several_readers_is_computed_once():
    x, picks = te.placeholder((6, 40)), te.placeholder((4,), "int32")
    weights = topi.nn.softmax(x)
    picked = te.compute((4, 40), lambda i, j: weights[picks[i], j], "picked")
    parts = recognised.parts_of([x, picks, topi.exp(picked), topi.sum(weights, 0)])
    assert sorted(part.workload.label if part.workload else part.stages[0] for part in parts) == [
        *("elementwise", "max+sum", "picked", "sum")
    ]
    inputs = [*samples([(6, 40)], "float32"), np.int32([5, 0, 0, 2])]
    expected = special.softmax(inputs[0].astype(float), 1)
    assert_same(recognised.run(parts, inputs), [np.exp(expected[inputs[1]]), expected.sum(0)])


def test_what_follows_from_constants_is_constant():
    x, weight = te.placeholder((6, 40), name="x"), te.placeholder((40, 50), name="weight")
    first, second = recognised.parts_of([x, weight, x * topi.max(weight, 1)], ["weight"])
    assert [each.constant for each in (*first.buffers, *second.buffers)] == [True, True, False, True, False]


@pytest.mark.parametrize("fused", [False, True])
def test_relax_s_operators(fused):
    builder, shapes = relax.BlockBuilder(), [(1, 5, 24), (24,), (24,)]
    x, w, b = (relax.Var(name, relax.TensorType(shape, "float32")) for name, shape in zip("xwb", shapes, strict=True))
    with builder.function("main", [x, w, b]):
        with builder.dataflow():
            norm = relax.op.nn.layer_norm(relax.op.nn.gelu(x), w, b, -1)
            result = builder.emit_output(relax.op.nn.softmax(relax.op.nn.rms_norm(relax.op.nn.silu(norm), w), 1))
        builder.emit_func_output(result)
    steps = ["LegalizeOps", *(["AnnotateTIROpPattern", "FuseOps", "FuseTIR"] if fused else [])]
    module = tvm.transform.Sequential([getattr(relax.transform, each)() for each in steps])(builder.get())
    operations = set()
    for function in (each for each in module.functions.values() if isinstance(each, tirx.PrimFunc)):
        (part,) = recognised.parts_of(function)
        operations |= {op for each in part.workload.statement.passes for value in each for op in value.operations}
        inputs = samples([tuple(map(int, each.ty.shape)) for each in function.params[:-1]], "float32")
        expected = recognised.called(tvm.tirx.build(function.with_attr("global_symbol", "main")), inputs, part.writes)
        assert_same(recognised.run([part], inputs, recognised.on_the_cpu), list(expected))
    assert {"gelu", "silu", "exp_nonpositive"} <= operations


def along_rows(x, term, reducer=te.sum):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape[:1], lambda i: reducer(term(i, k), axis=k))


def another_row_s_maximum(x):
    highest = topi.max(x, 1)
    return te.compute(x.shape, lambda i, j: te.exp(x[i, j] - highest[j]))


def the_maximum_of_something_else(x):
    return topi.exp(x - topi.max(x * 0.01 - 3, 1, keepdims=True))


def nearly_gelu(x):
    return x * 0.5 * (1 + topi.erf(x * 0.7))


def nearly_silu(x):
    return x * topi.sigmoid(topi.transpose(x))


def a_sum_that_starts_from_five(x):
    return along_rows(x, lambda i, k: x[i, k], te.comm_reducer(lambda a, b: a + b, lambda _: tirx.const(5.0)))


def a_maximum_that_starts_from_one_and_a_half(x):
    return along_rows(x, lambda i, k: x[i, k], te.comm_reducer(lambda a, b: te.max(a, b), lambda _: tirx.const(1.5)))


def a_decaying_sum(x):
    return along_rows(x, lambda i, k: x[i, k], te.comm_reducer(lambda a, b: a * 0.5 + b, lambda _: tirx.const(0.0)))


def a_running_sum(x):
    k = te.reduce_axis((0, 6))
    return te.compute(x.shape, lambda i, j: te.sum(te.if_then_else(k <= j, x[i, k], 0.0), axis=k))


def a_rotation(x):
    doubled = x * 2
    return te.compute(x.shape, lambda i, j: te.if_then_else(j > 0, doubled[i, j - 1], doubled[(i + 5) % 6, 5]))


def a_shuffle(x):
    return te.compute(x.shape, lambda i, j: te.max(x[i, j * 3 % 5], j.astype("float32") / 8))


def a_rounding_to_a_half(x):
    return (x.astype("float16").astype("float32") - x) * 1e4


def positions_past_int32(x):
    return te.compute(x.shape, lambda i, j: x[i, j] * (j.astype("int64") * 2**30 > i).astype("float32"))


def the_place_of_the_maximum(x):
    return topi.argmax(x, 1)


NEAR_MISSES = {
    another_row_s_maximum: "",
    the_maximum_of_something_else: "",
    nearly_gelu: "",
    nearly_silu: "",
    a_sum_that_starts_from_five: "",
    a_maximum_that_starts_from_one_and_a_half: "",
    a_rounding_to_a_half: "",
    positions_past_int32: "",
    a_decaying_sum: "no sum, product, maximum or minimum",
    the_place_of_the_maximum: "no sum, product, maximum or minimum",
    a_running_sum: "",
    a_rotation: "",
    a_shuffle: "does not walk placeholder in even strides",
}


@pytest.mark.parametrize("function", NEAR_MISSES)
def test_a_near_miss_keeps_its_own_meaning(function):
    x, inputs = te.placeholder((6, 6)), samples([(6, 6)], "float32")
    definition = te.create_prim_func([x, function(x)])
    parts = recognised.parts_of(definition)
    reasons = "".join(part.reason for part in parts)
    assert NEAR_MISSES[function] in reasons and bool(reasons) == bool(NEAR_MISSES[function])
    statements = [part.workload.statement for part in parts if part.workload]
    operations = {op for each in statements for output in each.outputs for op in output.value.operations}
    assert operations.isdisjoint(["exp_nonpositive", "gelu", "silu"])
    expected = recognised.called(tvm.tirx.build(definition), inputs, parts[-1].writes)
    assert_same(recognised.run(parts, inputs, recognised.on_the_cpu), list(expected))


def test_a_buffer_that_is_written_twice_leaves_the_function_whole():
    @T.prim_func(s_tir=True)
    def twice(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
        for i in range(8):
            y[i] = x[i]
        for i in range(4):
            y[i] = y[i] + 1

    (part,) = recognised.parts_of(twice)
    assert "writes y in several places" in part.reason
    assert recognised.run([part], [np.zeros(8, np.float32)])[0].tolist() == [1] * 4 + [0] * 4


def test_a_condition_that_tvm_would_drop_is_refused():
    x, k = te.placeholder((6, 6)), te.reduce_axis((0, 6))
    running = te.compute(x.shape, lambda i, j: te.sum(x[i, k], axis=k, where=k <= j), "running")
    with pytest.raises(ts.WorkloadError, match=r"where= .* running"):
        ts.workload([x, running * 2])


@pytest.mark.parametrize(("dtype", "slope", "named"), [("bfloat16", 0.5**0.5, True), ("float32", 0.7, False)])
def test_only_a_constant_that_was_rounded_may_be_inexact(dtype, slope, named):
    x = te.placeholder((8,), "bfloat16")
    wide = x.astype(dtype)
    half, one, slope = (tirx.const(each, dtype) for each in (0.5, 1, slope))
    (part,) = recognised.parts_of([x, te.compute((8,), lambda i: wide[i] * half * (one + te.erf(wide[i] * slope)))])
    assert ("gelu" in part.workload.statement.outputs[0].value.operations) == named


def test_a_scheduled_function_is_left_as_it_is():
    x = te.placeholder((8, 8))
    schedule = tvm.s_tir.Schedule(te.create_prim_func([x, te.compute(x.shape, lambda i, j: x[j, i], "y")]))
    schedule.split(schedule.get_loops(schedule.get_sblock("y"))[0], [None, 3])
    assert [part.reason for part in recognised.parts_of(schedule.mod["main"])] == ["its loops are scheduled already"]


@st.composite
def steps(draw, tensor, array, earlier):
    """One more operator, in TOPI and in NumPy. `earlier` has the pairs so far."""
    shape, rank = array.shape, array.ndim
    axis, order = draw(st.integers(0, rank - 1)), draw(st.permutations(range(rank)))
    axes = tuple(sorted({axis, draw(st.integers(0, rank - 1))}))
    other, others = draw(st.sampled_from([each for each in earlier if each[1].shape == shape]))
    factor = draw(st.sampled_from([each for each in range(1, array.size + 1) if array.size % each == 0]))
    margin = [int(each == axis) for each in range(rank)]
    choices = [
        lambda: (topi.tanh(tensor) * other, np.tanh(array) * others),
        lambda: (topi.maximum(tensor, 0.25) - other, np.maximum(array, 0.25) - others),
        lambda: (topi.nn.softmax(tensor, axis), special.softmax(array, axis)),
        lambda: (other - topi.min(tensor, axes, True), others - array.min(axes, keepdims=True)),
        lambda: (topi.sum(tensor, axes, True), array.sum(axes, keepdims=True)),
        lambda: (topi.transpose(tensor, order), array.transpose(order)),
        lambda: (topi.reshape(tensor, (factor, 1, array.size // factor)), array.reshape(factor, 1, -1)),
        lambda: (topi.flip(tensor, axis), np.flip(array, axis)),
        lambda: (topi.nn.pad(tensor, margin, margin, 0.5), np.pad(array, np.c_[margin, margin], constant_values=0.5)),
        lambda: (topi.concatenate([tensor, other], axis), np.concatenate([array, others], axis)),
    ]
    return draw(st.sampled_from(choices))()


@given(st.lists(st.sampled_from([1, 2, 3, 4, 6, 11]), min_size=1, max_size=3), st.data())
def test_any_chain_of_operators(shape, data):
    inputs = samples([shape], "float32")
    chain = [(te.placeholder(shape), inputs[0].astype(float))]
    for _ in range(data.draw(st.integers(1, 4))):
        chain.append(data.draw(steps(*chain[-1], chain)))
    outputs = [each for each in chain[1:-1] if data.draw(st.booleans())] + chain[-1:]
    parts = recognised.parts_of([chain[0][0], *(tensor for tensor, _ in outputs)])
    for how in (
        recognised.by_reference,
        data.draw(st.sampled_from(recognised.ON_TARGETS)),
    ):
        for result, (_, expected) in zip(recognised.run(parts, inputs, how), outputs, strict=True):
            np.testing.assert_allclose(result, expected, 1e-4, 1e-4)


@given(st.lists(st.booleans(), min_size=6, max_size=6), st.sampled_from(["int32", "int64"]))
def test_it_does_not_matter_where_the_stages_are_cut(cuts, index_type):
    shape = [tirx.const(each, index_type) for each in (5, 12)]
    x, inputs = te.placeholder(shape), samples([(5, 12)], "float32")

    def parts(cuts):
        def stage(element):
            return te.compute(shape, element) if next(cuts) else element

        shifted = stage(lambda i, j: x[i, j] + (j - i).astype("float32"))
        negated = stage(lambda i, j: -shifted(i, j))
        gate = stage(lambda i, j: 1 / (1 + te.exp(negated(i, j))))
        active = stage(lambda i, j: shifted(i, j) * gate(i, j))
        squared = stage(lambda i, j: active(i, j) * active(i, j))
        total = along_rows(x, squared)
        scale = stage(lambda i, j: te.rsqrt(total[i] / 12 + 1e-5))
        return recognised.parts_of([x, te.compute(shape, lambda i, j: active(i, j) * scale(i, j))])

    (cut,), (whole,) = parts(iter(cuts)), parts(iter([False] * 6))
    assert cut.workload == whole.workload and "silu" in cut.workload.statement.outputs[0].value.operations
    shifted = inputs[0] + np.arange(12) - np.arange(5)[:, None]
    assert_same(recognised.run([cut], inputs), rms(shifted * special.expit(shifted)))


@given(
    st.lists(st.tuples(st.sampled_from(["add", "mul", "floordiv", "mod"]), st.integers(1, 12)), max_size=6), st.data()
)
def test_index_arithmetic_is_exact(operations, data):
    axes = [Position(name, extent) for name, extent in zip("ijk", (4, 6, 5), strict=True)]
    grids = dict(zip("ijk", np.indices((4, 6, 5)), strict=True))
    index, expected = Index.of(axes[0]), grids["i"]
    for name, number in operations:
        axis, factor = data.draw(st.sampled_from(axes)), data.draw(st.integers(-6, 12))
        index = getattr(operator, name)(index + Index.of(axis) * factor, number)
        expected = getattr(operator, name)(expected + grids[axis.name] * factor, number)
    assert (evaluate(index.expression, grids) == expected).all()
    assert index.bounds[0] <= expected.min() and expected.max() <= index.bounds[1]


def test_long_chains_are_cut_or_declined():
    x, inputs = te.placeholder((3, 8)), samples([(3, 8)], "float32")
    chain, expected = x, inputs[0].astype(float)
    for _ in range(5):
        chain, expected = topi.nn.softmax(chain + chain) * 4, special.softmax(2 * expected, 1) * 4
    for _ in range(160):
        chain = topi.transpose(chain)
    np.testing.assert_allclose(recognised.run(recognised.parts_of([x, chain]), inputs)[0], expected, 1e-3)
    (part,) = recognised.parts_of([x, te.compute((3,), lambda i: sum(x[i, j % 8] * (j + 2) for j in range(150)))])
    assert "operations deep" in part.reason


@pytest.mark.parametrize("gelu", [True, False])
def test_a_rounded_erf_is_kept_unless_it_is_a_gelus(gelu):
    x, half = te.placeholder((8,), "float16"), tirx.const(0.5, "float16")

    def value(i):
        erf = te.erf((x[i] * tirx.const(0.5**0.5, "float16")).astype("float32")).astype("float16")
        return x[i] * (half + erf * half) if gelu else x[i] + erf

    (part,) = recognised.parts_of([x, te.compute((8,), value)])
    operations = part.workload.statement.outputs[0].value.operations
    assert operations == ["cast", "gelu"] if gelu else operations[-4:] == ["erf", "cast", "cast", "add"]
