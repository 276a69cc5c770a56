"""Activations, as ONNX's operators and as exporters spell them out, join the kernel before them."""

import math

import numpy as np
import pytest
from kernels import ACTIVATIONS
from onnx_models import agrees, model, normal, operators, workloads
from onnx_models import setup_function as setup_function

import tilescout as ts
from tilescout.graph.tasks import model_tasks

NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "cubic": 0.044715, "root": math.sqrt(2)}
NUMBERS |= {"slope": math.sqrt(2 / math.pi), "both": 0.044715 * math.sqrt(2 / math.pi), "sixth": 1 / 6}
NUMBERS |= {"near_six": 6.004, "large": 3e4, "quick": 1.702}
TANH_TAIL = "t = Tanh(inner) g = Add(t, one) h = Mul(x, half) y = Mul(h, g)"
SPELLINGS = [
    ("sigmoid", "y = Sigmoid(x)"),
    ("sigmoid", "n = Neg(x) e = Exp(n) d = Add(e, one) y = Reciprocal(d)"),
    ("tanh", "y = Tanh(x)"),
    ("silu", "s = Sigmoid(x) y = Mul(s, x)"),
    ("silu", "y = Swish(x)"),
    ("silu", "n = Neg(x) e = Exp(n) d = Add(one, e) y = Div(x, d)"),
    ("relu6", "y = Clip(x, zero, six)"),
    ("relu6", "p = Max(zero, x) y = Min(six, p)"),
    ("hardswish", "y = HardSwish(x)"),
    ("hardswish", "g = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, g)"),
    ("hardswish", "s = Add(x, three) c = Clip(s, zero, six) p = Mul(x, c) y = Div(p, six)"),
    ("hardswish", "s = Add(x, three) c = Clip(s, zero, six) g = Mul(c, sixth) y = Mul(g, x)"),
    ("gelu", "s = Div(x, root) e = Erf(s) g = Add(e, one) p = Mul(x, g) y = Mul(p, half)"),
    ("gelu_tanh", 'y = Gelu<approximate="tanh">(x)'),
    ("gelu_tanh", f"c = Pow(x, three) a = Mul(c, cubic) s = Add(x, a) inner = Mul(s, slope) {TANH_TAIL}"),
    ("gelu_tanh", f"q = Mul(x, x) c = Mul(q, x) a = Mul(both, c) s = Mul(x, slope) inner = Add(a, s) {TANH_TAIL}"),
    ("gelu_tanh", f"a = Mul(x, cubic) q = Mul(a, x) s = Add(q, one) b = Mul(x, slope) inner = Mul(b, s) {TANH_TAIL}"),
]
LOOKALIKES = [
    "y = Clip(x, zero, near_six)",
    "y = Clip(x, half, six)",
    "y = Swish<alpha=1.702>(x)",
    "g = HardSigmoid(x) y = Mul(x, g)",
    "s = Sigmoid(x) y = Mul(s, other)",
    "a = Add(x, large) b = Sub(a, large) s = Sigmoid(x) y = Mul(b, s)",
    f"c = Pow(x, two) a = Mul(c, cubic) s = Add(x, a) inner = Mul(s, slope) {TANH_TAIL}",
    f"c = Pow(x, three) a = Mul(c, cubic) s = Add(x, a) inner = Mul(s, quick) {TANH_TAIL}",
]


def dense(body, dtype):
    kind = "float" if dtype == "float32" else dtype
    weights = NUMBERS | {"w": normal(16, 24), "bias": normal(24), "other": normal(5, 24)}
    weights = {name: np.asarray(value, dtype) for name, value in weights.items()}
    signature = f"({kind}[5, 16] given) => ({kind}[5, 24] y)"
    return model(signature, f"product = MatMul(given, w) x = Add(product, bias) {body}", 24, **weights), weights


def fused_activation(proto):
    (work,) = model_tasks(proto, "cpu", None).workloads
    return work.act


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("act", "body"), SPELLINGS)
def test_each_spelling_is_fused(act, body, dtype):
    assert fused_activation(dense(body, dtype)[0]) == act


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("body", LOOKALIKES)
def test_another_function_is_not_taken_for_an_activation(body, dtype):
    assert fused_activation(dense(body, dtype)[0]) not in ("relu6", "silu", "hardswish", "gelu_tanh")


@pytest.mark.parametrize(("act", "body"), dict(SPELLINGS).items())
def test_a_fused_model_is_one_kernel_with_the_right_values(act, body):
    proto, weights = dense(body, "float32")
    compiled, given = ts.compile(proto), normal(5, 16)
    expected = ACTIVATIONS[act](given.astype(float) @ weights["w"] + weights["bias"])
    np.testing.assert_allclose(compiled(given=given)["y"], expected, 1e-5, 1e-5)
    assert operators(compiled) == ["matmul"]


def test_halves_that_are_widened_for_the_activation():
    body = "wide = Cast<to=1>(x) s = Sigmoid(wide) p = Mul(wide, s) y = Cast<to=10>(p)"
    assert fused_activation(dense(body, "float16")[0]) == "silu"


def test_convolutions_and_a_value_that_is_used_again():
    body = """
        a = Conv(x, w) g = HardSigmoid<alpha=0.16666667>(a) b = Mul(a, g) c = Conv(b, w) d = Clip(c, zero, six)
        e = Conv(d, w) s = Sigmoid(e) y = Mul(e, s)"""
    signature = "(float[1, 8, 5, 5] x) => (float[1, 8, 5, 5] y, float[1, 8, 5, 5] e)"
    compiled = agrees(model(signature, body, w=normal(8, 8, 1, 1), zero=0.0, six=6.0), {"x": normal(1, 8, 5, 5)})
    assert [work.act for work in workloads(compiled)] == ["hardswish", "relu6", "none"]
