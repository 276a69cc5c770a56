"""Expressions over the elementwise table."""

import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
from kernels import ACTIVATIONS

from tilescout.ir import elementwise
from tilescout.ir.expression import Constant, Load, apply, evaluate
from tilescout.ir.spellings import spellings, spelt_with

X = Load("x", "float32")


def test_equal_trees_are_one_key_and_survive_pickling():
    first, second = (apply("silu", X) * math.nan + 1 for _ in range(2))
    assert first.operations == ["silu", "multiply", "add"]
    assert len({first, second, pickle.loads(pickle.dumps(first))}) == 1
    assert Constant(0.0, "float32") != Constant(-0.0, "float32")


def test_shared_subexpressions_are_visited_once():
    value = X
    for _ in range(60):
        value = value + value
    assert (len(value.operations), evaluate(value, {"x": 1.0})) == (60, 2.0**60)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("swish", X), "not an elementwise operation"),
        (("relu", X, X), "takes 1 operands, not 2"),
        (("add", X, Load("i", "int32")), "float32 and int32"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        apply(*arguments)


def test_only_a_cast_to_a_half_rounds_an_exact_value():
    arrays = {"x": np.float32([1])}
    assert evaluate(X + 2**-30, arrays) == 1 < evaluate(X + 2**-30, arrays, exact=True)
    assert evaluate((X + 2**-12).astype("float16"), arrays, exact=True) == 1


@pytest.mark.parametrize("name", elementwise.ACTIVATIONS)
def test_every_spelling_means_its_activation(name):
    x = np.linspace(-9, 9, 145)
    for expression in (apply(name, X), spelt_with(name, ()), *spellings(name)):
        np.testing.assert_allclose(evaluate(expression, {"x": x}, exact=True), ACTIVATIONS[name](x), 1e-12, 1e-12)


def test_workloads_and_their_references_need_no_tvm():
    script = (
        "import sys; from tilescout.ops import Matmul; work = Matmul(m=2, n=2, k=2, bias=1, act='silu');"
        "work.reference(work.sample_inputs()); assert 'tvm' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
