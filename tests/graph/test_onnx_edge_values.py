"""Each operator on NaN, infinities, the limits of each type and empty axes, against SciPy and Python's integers."""

import itertools
import operator
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from onnx import helper
from scipy import special
from single_nodes import PLACES, Case, assert_cases, model_of, type_of

import tilescout as ts
from tilescout.backends.cuda.toolchain import find_tool

FLOATS = ["float32", "float16", "bfloat16", "float64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# An example is a model of dozens of nodes.
few = settings(max_examples=settings.default.max_examples // 7, phases=[Phase.generate])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")


def edges(name):
    if name == "bool":
        return np.array([False, True])
    if name in INTEGERS:
        low, high, bits = np.iinfo(name).min, np.iinfo(name).max, np.iinfo(name).bits
        values = {low, low + 1, -100, -3, -2, -1, 0, 1, 2, 3, 39, 100, bits - 1, bits, high - 1, high}
        return np.array(sorted(each for each in values if each >= low), name)
    largest, least = {"float16": (65504, 7e-5), "float64": (1.7e308, 1e-290)}.get(name, (3.3e38, 1e-30))
    sizes = np.array([0, least, 1e-4, 0.3, 0.5, 0.999, 1, 1.5, 2.5, 12, 30, 89, 1000, largest, np.inf])
    return np.array([*sizes, *-sizes, np.nan]).astype(type_of(name))


def pairs(name):
    first, second = np.meshgrid(edges(name), edges(name))
    return first.ravel(), second.ravel()


def elu(x, alpha):
    return np.where(x < 0, alpha * np.expm1(x), x)


UNARY = {
    **{op: getattr(np, op.lower()) for op in ("Abs", "Sqrt", "Exp", "Log", "Floor", "Ceil", "Round", "Sign")},
    **{op: getattr(np, op.lower()) for op in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Reciprocal")},
    **{f"A{op}": getattr(np, f"arc{op}") for op in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "Neg": np.negative,
    "Erf": special.erf,
    "Sigmoid": special.expit,
    "IsNaN": np.isnan,
    "IsInf": np.isinf,
    "Relu": lambda x: np.maximum(x, 0),
    "LeakyRelu": lambda x: np.where(x < 0, x * np.float32(0.01), x),
    "Elu": lambda x: elu(x, 1),
    "Celu": lambda x: elu(x, 1),
    "Selu": lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772),
    "Softplus": lambda x: -special.log_expit(-x),
    "Mish": lambda x: x * np.tanh(-special.log_expit(-x)),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "HardSigmoid": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Gelu": lambda x: np.where(x == -np.inf, 0, x * special.ndtr(x)),
}
# These hold a constant that is rounded to the type, or are accurate only in absolute terms.
ABSOLUTE = {"Gelu": 1e-6, "HardSigmoid": 1e-3, "HardSwish": 1e-3}
COMPARISONS = {"Equal": operator.eq, "Less": operator.lt, "LessOrEqual": operator.le, "Greater": operator.gt}
ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}


def rounded(values, like):
    return values.astype(like.dtype) if values.dtype.kind == "f" else values


def float_cases(name):
    x, (a, b) = edges(name), pairs(name)
    references = UNARY | ({"LeakyRelu": lambda x: np.where(x < 0, x * 0.01, x)} if name == "float64" else {})
    cases = [Case(op, [x], rounded(f(x.astype(float)), x), {}, ABSOLUTE.get(op, 0)) for op, f in references.items()]
    binary = {**COMPARISONS, **ARITHMETIC, "Div": np.divide, "Max": np.maximum, "Min": np.minimum, "Pow": np.power}
    wide = a.astype(float), b.astype(float)
    cases += [Case(op, [a, b], rounded(f(*wide), a)) for op, f in binary.items()]
    cases += [Case("Mod", [a, b], rounded(f(*wide), a), {"fmod": n}) for n, f in enumerate((np.mod, np.fmod))]
    zero, two = np.zeros(1, x.dtype), np.full(1, 2, x.dtype)
    return [
        *cases,
        Case("Clip", [x, list(-two), list(two)], rounded(np.clip(x.astype(float), -2, 2), x)),
        Case("Div", [x, list(zero)], rounded(x.astype(float) / 0, x)),
        Case("Mul", [x, list(zero)], rounded(x.astype(float) * 0, x)),
        Case("Cast", [x], x.astype(float) != 0, {"to": 9}),
    ]


def truncated(a, b):
    return b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def integer_cases(name):
    (a, b), bits = pairs(name), np.iinfo(name).bits

    def exact(op, function, inputs=(a, b), **attributes):
        columns = np.broadcast_arrays(*inputs)
        values = [int(function(*map(int, each))) % 2**bits for each in zip(*columns, strict=True)]
        return Case(op, list(inputs), np.array(values, f"uint{bits}").view(name), attributes)

    cases = [Case(op, [a, b], f(a, b)) for op, f in COMPARISONS.items()]
    cases += [exact(op, f) for op, f in {**ARITHMETIC, "Max": max, "Min": min}.items()]
    for divisor in (b, *([each] for each in edges(name)[[0, -1]]), [a.dtype.type(0)]):
        cases += [
            exact("Div", truncated, (a, divisor)),
            exact("Mod", lambda a, b: b and a % b, (a, divisor)),
            exact("Mod", lambda a, b: b and a - b * truncated(a, b), (a, divisor), fmod=1),
        ]
    return [
        *cases,
        exact("BitShift", lambda a, b: a << b if 0 <= b < bits else 0, direction="LEFT"),
        exact("BitShift", lambda a, b: a >> (b if 0 <= b < bits else bits), direction="RIGHT"),
        exact("Pow", lambda a, b: pow(a, abs(b), 2**bits) * (b >= 0 or abs(a) == 1)),
        exact("Abs", abs, [a]),
        exact("Sign", lambda a: (a > 0) - (a < 0), [a]),
    ]


def boolean_cases(name):
    a, b = (np.tile(each, 9) for each in pairs(name))
    binary = {"Equal": operator.eq, "Xor": operator.ne, "And": operator.and_, "Or": operator.or_}
    return [*(Case(op, [a, b], f(a, b)) for op, f in binary.items()), Case("Where", [a, b, a], a & b)]


def elementwise_cases(name):
    return (float_cases if name in FLOATS else integer_cases if name in INTEGERS else boolean_cases)(name)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", [*FLOATS, "int8", "uint8", "int32", "int64", "uint64", "bool"])
def test_elementwise_operators(name, place):
    assert_cases(elementwise_cases(name), place)


@pytest.mark.parametrize("name", ["float16", "int8", "uint32", "int64"])
def test_rows_shorter_than_a_vector(name):
    def shortened(x):
        return x[-3:] if isinstance(x, np.ndarray) else x

    cases = elementwise_cases(name)
    assert_cases([replace(c, inputs=list(map(shortened, c.inputs)), expected=c.expected[-3:]) for c in cases])


def log_softmax(x, axis):
    below = x - x.max(axis, keepdims=True)
    smaller = np.sort(np.exp(below), axis).take(range(x.shape[axis] - 1), axis)
    return below - np.log1p(smaller.sum(axis, keepdims=True) + 0 * below.max(axis, keepdims=True))


def reduction_cases(x, axis):
    name, size = x.dtype.name, x.shape[axis]
    wide = x.astype(float) if name in FLOATS else x
    low, high = (-np.inf, np.inf) if name in FLOATS else edges(name)[[0, -1]]
    reductions = {"Max": wide.max(axis, initial=low), "Min": wide.min(axis, initial=high)}
    if name not in ("bool", "uint8"):
        reductions |= {"Sum": wide.sum(axis), "L1": np.abs(wide).sum(axis), "SumSquare": np.square(wide).sum(axis)}
        reductions["Prod"] = wide.prod(axis)
    if name in FLOATS:
        reductions |= {"Mean": wide.sum(axis) / size, "L2": np.sqrt(reductions["SumSquare"])}
        reductions["LogSumExp"] = np.logaddexp.reduce(wide, axis, initial=-np.inf)
    slack = {"Sum": 1e-2, "Mean": 1e-3, "LogSumExp": 1e-6}
    cases = [
        Case(f"Reduce{op}", [x, [axis]], y.astype(x.dtype), {"keepdims": 0}, slack.get(op, 0))
        for op, y in reductions.items()
        # A product that overflows on the way depends on its order.
        if op != "Prod" or name not in FLOATS or size < 4
    ]
    for op, last in itertools.product(("Max", "Min"), (0, 1)) if size and name != "bool" else ():
        found = getattr(np, f"arg{op.lower()}")(np.flip(wide, axis) if last else wide, axis, keepdims=True)
        cases.append(
            Case(f"Arg{op}", [x], size - 1 - found if last else found, {"axis": axis, "select_last_index": last})
        )
    if name in FLOATS:
        hidden = (wide == -np.inf).all(axis, keepdims=True)
        along = {
            "Softmax": lambda: np.where(hidden, 0, special.softmax(wide, axis)),
            "LogSoftmax": lambda: log_softmax(wide, axis),
            "Hardmax": lambda: np.indices(x.shape)[axis] == wide.argmax(axis, keepdims=True),
        }
        cases += [Case(op, [x], f().astype(x.dtype) if x.size else x, {"axis": axis}) for op, f in along.items()]
    return cases


def rows_of_edges(name, length, seed):
    """A row of each edge value, then rows of ordinary values with one edge value each."""
    random, values = np.random.default_rng(seed), edges(name)
    if name in FLOATS:
        values = values[~np.isin(values, values[[1, 13, 16, 28]])]
    ordinary = (
        random.normal(0, 3, (len(values), length)) if name in FLOATS else random.integers(0, 9, (len(values), length))
    )
    ordinary = ordinary.astype(values.dtype)
    if length:
        ordinary[range(len(values)), random.integers(length, size=len(values))] = values
    return np.concatenate([np.repeat(values[:, None], length, 1), ordinary])


@pytest.mark.parametrize(
    ("name", "place"),
    [
        *(
            ("float32", place) if isinstance(place, str) else pytest.param("float32", "cuda", marks=place.marks)
            for place in PLACES
        ),
        *itertools.product(["float16", "float64", "uint8", "int64", "uint64", "bool"], ["cpu"]),
        *itertools.product(["float64", "int64"], ["emulated", "folded"]),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("float64", "uint8", "int64")),
    ],
)
@few
@given(st.sampled_from([70, 1, 3, 16, 37]), st.integers(0, 1), st.integers(0, 2**16))
def test_reductions(name, place, length, axis, seed):
    x = rows_of_edges(name, length, seed)
    cases = reduction_cases(x if axis else x.T.copy(), axis)
    assert_cases(cases + reduction_cases(x[:, :0], 1) + reduction_cases(x[:0], 1) * bool(length), place)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("shape", [(9,), (5, 6), (4, 5, 3)])
def test_max_pool_keeps_a_nan(shape, place):
    x = np.random.default_rng(0).choice(edges("float32"), (2, 19, *shape))
    axes = tuple(range(2, x.ndim))
    windows = np.lib.stride_tricks.sliding_window_view(x, [2] * len(shape), axes)
    expected = windows.max(tuple(range(-len(shape), 0)))
    cases = [Case("MaxPool", [x], expected, {"kernel_shape": [2] * len(shape)})]
    assert_cases([*cases, Case("GlobalMaxPool", [x], x.max(axes, keepdims=True))], place)


@settings(few, max_examples=settings.default.max_examples // 2)
@given(
    st.sampled_from([*FLOATS, *INTEGERS, "bool"]),
    st.tuples(st.sampled_from([2, 0, 1]), st.sampled_from([19, 0, 1])),
    st.sampled_from(["cpu", "emulated"]),
)
def test_rearranging_keeps_every_value(name, shape, place):
    x, (rows, columns) = np.random.default_rng(0).choice(edges(name), shape), shape
    picks, zero = np.arange(-columns, columns)[::-1].copy(), np.zeros((), x.dtype)
    cases = [
        Case("Transpose", [x], x.T),
        Case("Flatten", [x], x.reshape(1, x.size), {"axis": 0}),
        Case("Concat", [x, x], np.hstack([x, x]), {"axis": 1}),
        Case("Tile", [x, [2, 3]], np.tile(x, (2, 3))),
        Case("Expand", [x, [2, 1, 1]], np.stack([x, x])),
        Case("Slice", [x, [2**63 - 1], [-(2**63)], [1], [-2]], x[:, ::-2]),
        Case("Pad", [x, [1, 0, 0, 2]], np.pad(x, ((1, 0), (0, 2)))),
        Case("Trilu", [x], np.where(np.tri(rows, columns, -1), zero, x)),
        Case("Gather", [x, picks], x[:, picks], {"axis": 1}),
        Case("GatherElements", [x, np.tile(picks, (rows, 1))], x[:, picks], {"axis": 1}),
        Case("ScatterND", [x, np.arange(rows)[::-1, None].copy(), x], x[::-1]),
        Case("Where", [x.astype(float) > 0, x, zero], np.where(x.astype(float) > 0, x, zero)),
    ]
    assert_cases(cases, place)


@pytest.mark.parametrize("place", PLACES)
def test_casts_and_quantising(place):
    cases = []
    for source, to in itertools.product(["float32", "bfloat16", "int8", "uint64"], ["float16", "float64", "int32"]):
        x = edges(source)
        # ONNX leaves a float that the integer cannot hold undefined.
        x = x[np.abs(x.astype(float)) < 2**31] if source in FLOATS and to in INTEGERS else x
        cases.append(Case("Cast", [x], x.astype(to), {"to": helper.np_dtype_to_tensor_dtype(np.dtype(to))}))
    x, step = edges("float32")[:-1], np.float32([0.2])
    for name in ("int8", "uint8", "int16"):
        zero, whole = np.full(1, 3, name), edges(name)
        cases += [
            Case("QuantizeLinear", [x, step, zero], np.clip(np.rint(x / step) + 3, whole[0], whole[-1]).astype(name)),
            Case("DequantizeLinear", [whole, step, zero], (whole - np.float32(3)) * step),
        ]
    assert_cases(cases, place)


@pytest.mark.skipif(find_tool("nvcc") is None, reason="needs nvcc")
def test_the_layers_compile_for_a_gpu():
    cases = [case for name in ("float64", "int8", "bool") for case in elementwise_cases(name)]
    for name in ("float32", "uint64"):
        x, rows = rows_of_edges(name, 5000, 0), np.array([[1], [0]])
        cases += reduction_cases(x, 1)[:9]
        cases += [Case("ScatterND", [x, rows, x[:2]], None, {"reduction": kind}) for kind in ("none", "max")]
    layers = ts.compile(model_of(cases, 22)[0], "cuda:sm_80", check=False).layers
    assert {"scatter", "norm", "acosh", "shift_left"} <= {layer["op"] for layer in layers}
    assert {layer["schedule"] for layer in layers} == {"built in"}
