"""Users' functions: integer operands get the widest range that is safe, and outputs must be written whole."""

import numpy as np
import pytest
from tvm import te, tirx
from tvm.script import tirx as T

import tilescout as ts
from tilescout.ops.functions.function import as_workload


def of_table(element, dtype="int32"):
    table, numbers = te.placeholder((100,), name="table"), te.placeholder((3, 400), dtype, "numbers")
    return [table, numbers, te.compute((3, 400), lambda i, j: element(table, numbers[i, j], j))]


@pytest.mark.parametrize(
    ("element", "dtype", "lowest", "highest"),
    [
        (lambda table, n, j: table[n], "int32", 0, 99),
        (lambda table, n, j: table[n], "int8", 0, 99),
        (lambda table, n, j: table[n], "int64", 0, 99),
        (lambda table, n, j: table[n * 90], "int32", 0, 1),
        (lambda table, n, j: table[(n >> 28) & 15], "int32", -(2**30), 2**30),
        (lambda table, n, j: tirx.if_then_else(tirx.all(n >= 0, n < 100), table[n], 0.0), "int32", -(2**30), 2**30),
        (lambda table, n, j: table[j % n % 100], "uint8", 1, 250),
        (lambda table, n, j: tirx.sin(n.astype("float32") * table[0] + table[1]), "int32", 0, 2),
    ],
    ids=["index", "byte index", "long index", "strided", "nibble", "tested index", "divisor", "angle"],
)
def test_an_integer_gets_its_widest_safe_range(element, dtype, lowest, highest):
    work = as_workload(of_table(element, dtype))
    samples = work.sample_inputs()
    numbers = (samples | work.widened(samples))["numbers"]
    if highest == 2**30 or dtype == "uint8":
        assert numbers.min() <= lowest and numbers.max() >= highest
    else:
        assert (numbers.min(), numbers.max()) == (lowest, highest)
    assert "elements against" in ts.build(work, threads=1).checked


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda a, b: a * 4, lambda t, a: t // 2),
        (lambda a, b: a + b, lambda t, a: (t > a).astype("int32")),
        (lambda a, b: a * 3 + b, lambda t, a: t % 3),
    ],
    ids=["quotient", "comparison", "remainder"],
)
def test_an_overflow_that_the_compiler_assumes_away_is_no_alarm(first, second):
    a, b = (te.placeholder((64,), "int32", name) for name in "ab")
    between = te.compute((64,), lambda i: first(a[i], b[i]))
    kernel = ts.build([a, b, te.compute((64,), lambda i: second(between[i], a[i]))], threads=1)
    assert "wide integers" in kernel.checked


def test_an_index_is_followed_through_an_intermediate():
    table, numbers = te.placeholder((50,), name="table"), te.placeholder((64,), "int32", "numbers")
    places = te.compute((64,), lambda i: 49 - numbers[i])
    kernel = ts.build([table, numbers, te.compute((64,), lambda i: table[places[i]])], threads=1)
    values, wanted = np.arange(50, dtype=np.float32), np.arange(64, dtype=np.int32) % 50
    np.testing.assert_array_equal(kernel(values, wanted), 49 - wanted)


def test_scalar_boolean_and_64_bit_operands_are_checked():
    step, flags = te.placeholder((), "int64", "step"), te.placeholder((6,), "bool", "flags")
    kernel = ts.build([step, flags, te.compute((6,), lambda i: step() ^ flags[i].astype("int64"))], threads=1)
    assert kernel(np.array(2**60), np.arange(6) % 2 == 1).tolist() == [2**60, 2**60 + 1] * 3
    assert "wide integers" in kernel.checked


def test_a_function_without_inputs_is_checked():
    assert ts.build([te.compute((4,), lambda i: i * 2)], threads=1)().tolist() == [0, 2, 4, 6]


def test_a_function_that_no_integer_suits_is_refused():
    with pytest.raises(ts.WorkloadError, match="out of range"):
        ts.build(of_table(lambda table, n, j: table[n + 1000]), threads=1)


def writing(target):
    @T.prim_func(s_tir=True)
    def function(a: T.Buffer((8,), "float32"), b: T.Buffer((8,), "float32")):
        for i in range(8):
            with T.sblock("each"):
                v = T.axis.spatial(8, i)
                if target == "first":
                    a[v] = b[v]
                elif target == "both":
                    b[v] = a[v]
                    a[v] = T.float32(0)
                else:
                    b[v] = T.min(b[v], -a[v] * a[v])

    return function


@pytest.mark.parametrize("target", ["both", "in place"])
def test_a_function_that_reads_what_its_output_held_is_refused(target):
    with pytest.raises(ts.WorkloadError, match="whatever the outputs held before"):
        ts.build(writing(target), threads=1)


def test_an_output_may_come_first():
    kernel = ts.build(writing("first"), threads=1)
    assert kernel.operands == ("b",) and kernel(np.arange(8, dtype=np.float32)).tolist() == list(range(8))
