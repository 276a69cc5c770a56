"""Users' definitions that are built for more than one target."""

import numpy as np
import pytest
from tvm import te, topi

import tilescout as ts


def product(x, w, name="product"):
    k = te.reduce_axis((0, w.shape[0]))
    return te.compute((x.shape[0], w.shape[1]), lambda i, j: te.sum(x[i, k] * w[k, j], k), name=name)


def centred():
    """An output comes before the input."""
    x, k = te.placeholder((6, 33), name="x"), te.reduce_axis((0, 33))
    total = te.compute((6,), lambda i: te.sum(x[i, k], k), name="total")
    return [total, x, te.compute((6, 33), lambda i, j: x[i, j] - total[i] / 33, name="rest")]


def embedded():
    table, ids = te.placeholder((50, 32), name="table"), te.placeholder((24,), "int32", "ids")
    w = te.placeholder((32, 40), name="w")
    rows = te.compute((24, 32), lambda i, j: table[ids[i], j], name="gather")
    return ts.workload([table, ids, w, product(rows, w)], name="embed", constants=["w"])


def two_layers():
    x, first, second = (
        te.placeholder(shape, name=name) for name, shape in (("x", (24, 32)), ("first", (32, 40)), ("second", (40, 16)))
    )
    hidden = topi.nn.relu(product(x, first))
    return ts.workload([second, x, first, product(hidden, second, "y")], constants=["first", "second"])


def assert_centres(kernel):
    x = np.arange(198, dtype=np.float32).reshape(6, 33) % 7
    total, rest = kernel(x)
    np.testing.assert_array_equal(total, x.sum(1))
    np.testing.assert_allclose(rest, x - x.mean(1, keepdims=True), atol=1e-5)
    # One is strided, and the other is the input.
    out = np.zeros(12, np.float32)[::2], x
    assert all(a is b for a, b in zip(kernel(x, out=out), out, strict=True))
    np.testing.assert_array_equal(out[0], total)
    np.testing.assert_array_equal(x, rest)
    with pytest.raises(ts.OperandError, match=r"writes \(total, rest\), so out must be a tuple of 2"):
        kernel(x, out=x)
