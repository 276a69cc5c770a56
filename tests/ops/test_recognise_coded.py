import kernels
import numpy as np
import pytest
from tvm import te

import tilescout as ts

M, N, K, GROUP = 3, 20, 64, 16


def product(decode, m=M, dtype="float32", constants=True, **weights):
    """silu(x @ decode(n, k)), where each keyword is the shape and the type of a weight."""
    x, term = te.placeholder((m, K), dtype, "x"), te.reduce_axis((0, K), "k")
    given = [te.placeholder(*form, name) for name, form in weights.items()]
    w = te.compute((N, K), lambda n, k: decode(n, k, *given), name="w")
    sums = te.compute((m, N), lambda i, j: te.sum(x[i, term].astype("float32") * w[j, term].astype("float32"), term))
    y = te.compute((m, N), lambda i, j: (sums[i, j] * te.sigmoid(sums[i, j])).astype(dtype), name="y")
    return ts.workload([x, *given, y], constants=list(weights) if constants else [])


def nibbles(n, k, b, s):
    return (((b[n, k // 2].astype("int32") >> k % 2 * 4) & 15) - 8).astype(s.dtype) * s[n, k // GROUP]


def words_along_k(n, k, b, z, s):
    """As GPTQ stores them."""
    code, zero = (b[k // 8, n] >> k % 8 * 4) & 15, z[k // GROUP, n].astype("int32") & 15
    return s[k // GROUP, n] * (code.astype("float32") - zero.astype("float32"))


def signed_nibbles_along_n(n, k, b, s):
    byte = b[k, n // 2]
    return te.if_then_else(n % 2 == 0, (byte << 4) >> 4, byte >> 4).astype("float32") * s[n]


NIBBLES = {"b": ((N, K // 2), "uint8"), "s": ((N, K // GROUP), "float32")}
BY_GROUP = (K // GROUP, N)


@pytest.mark.parametrize(
    ("decode", "options", "expected"),
    [
        (nibbles, NIBBLES | {"m": 1}, ("int4", GROUP, False, "float32")),
        (nibbles, NIBBLES | {"s": ((N, K // GROUP), "float16"), "dtype": "float16"}, ("int4", GROUP, False, "float16")),
        (
            words_along_k,
            {"b": ((K // 8, N), "int32"), "z": (BY_GROUP, "uint8"), "s": (BY_GROUP, "float32")},
            ("int4", GROUP, True, "float32"),
        ),
        (signed_nibbles_along_n, {"b": ((K, N // 2), "int8"), "s": ((N,), "float32")}, ("int4", 0, False, "float32")),
        (lambda n, k, b: b[k, n].astype("float32"), {"b": ((K, N), "uint8")}, ("int8", 0, True, "float32")),
        (
            lambda n, k, b, s: b[n, k].astype("float32") * s[n],
            {"b": ((N, K), "int8"), "s": ((N,), "float32"), "m": 1},
            ("int8", 0, False, "float32"),
        ),
    ],
)
def test_a_definition_that_decodes_its_weights_runs_on_the_codes(decode, options, expected):
    work = product(decode, **options)
    main = work.principal
    assert (main.weights, main.group, main.weight_zeros, main.dtype) == expected
    kernel, inputs = ts.build(work), work.sample_inputs()
    assert "coded_stream" in kernel.family
    reference = work.reference(inputs)
    slack = np.abs(reference).max() * (2e-3 if main.dtype == "float16" else 1e-5)
    np.testing.assert_allclose(kernels.wide(kernel(**inputs)), reference, atol=slack)


def test_an_npu_decodes_the_weights_first():
    assert (
        "coded"
        not in ts.build(
            product(nibbles, dtype="float16", **NIBBLES | {"s": ((N, K // GROUP), "float16")}), "npu"
        ).family
    )


@pytest.mark.parametrize(
    "work",
    [
        lambda: product(nibbles, constants=False, **NIBBLES),
        lambda: product(lambda n, k, b: b[n, k].astype("float32"), b=((N, K), "int16")),
        lambda: product(lambda n, k, b: b[n, k].astype("float32") - 0.5, b=((N, K), "int8")),
    ],
)
def test_other_weights_are_decoded_in_a_part_of_their_own(work):
    assert [each.workload.op for each in work().parts] == ["rows", "einsum"]
