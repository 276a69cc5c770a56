"""Users' definitions are read as parts, and the parts compute what NumPy does."""

import pickle

import numpy as np
import pytest
import recognised
from scipy import special
from tvm import te, tirx, topi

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


@pytest.mark.parametrize("name", CASES)
def test_a_definition_becomes_rows(name):
    function, shapes, dtype, count, ops = CASES[name]
    tensors = [te.placeholder(shape, dtype) for shape in shapes]
    outputs, expected = function(*tensors)
    parts = recognised.parts_of([*tensors, *(outputs if isinstance(outputs, list) else [outputs])])
    assert [part.reason for part in parts] == [""] * count
    assert {*pickle.loads(pickle.dumps(parts))} == {*parts}
    assert {*ops} <= {op for each in parts[-1].workload.statement.outputs for op in each.value.operations}
    inputs = samples(shapes, dtype)
    for how in (recognised.by_reference, recognised.by_definition, recognised.on_the_cpu, recognised.on_the_emulator):
        assert_same(recognised.run(parts, inputs, how), expected(*(each.astype(float) for each in inputs)))
