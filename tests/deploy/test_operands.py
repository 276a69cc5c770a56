from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilescout as ts

A, B = (np.random.default_rng(seed).integers(-9, 9, (96, 96)).astype("f") for seed in (0, 1))


@pytest.fixture(scope="module", params=[0, 1], ids=["fresh_b", "const_b"])
def kernel(request):
    return ts.build(ts.matmul(m=96, n=96, k=96, const_b=request.param), threads=2)


def unaligned(array, offset):
    copy = np.zeros(array.nbytes + offset, np.uint8)[offset:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


FORMS = {
    "strided": lambda array: np.repeat(array, 2, axis=1)[:, ::2],
    "transposed": np.asfortranarray,
    "reversed": lambda array: array[::-1].copy()[::-1],
    "off a cache line": lambda array: unaligned(array, 4),
    "off an element": lambda array: unaligned(array, 1),
    "big-endian": lambda array: array.astype(">f4"),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_arrangement_in_memory_gives_the_right_answer(kernel, form):
    out = form(np.zeros_like(A))
    assert kernel(form(A), form(B), out=out) is out
    np.testing.assert_array_equal(out, A @ B)
    np.testing.assert_array_equal(kernel.bind(b=form(B))(A), A @ B)


def test_read_only_arrays_are_read_and_never_written(kernel):
    frozen = np.frombuffer(A.tobytes(), "f").reshape(A.shape)
    np.testing.assert_array_equal(kernel(frozen, frozen), A @ A)
    with pytest.raises(ts.OperandError, match="out is read-only"):
        kernel(A, B, out=frozen)


def test_the_output_may_be_an_input(kernel):
    a = A.copy()
    np.testing.assert_array_equal(kernel(a, B, out=a), A @ B)


def test_bind_keeps_its_own_copy(kernel):
    b = B.copy()
    layer = kernel.bind(b=b)
    b[:] = 0
    assert (layer.operands, kernel.operands) == (("a",), ("a", "b"))
    np.testing.assert_array_equal(layer(a=A), A @ B)


def test_a_dlpack_tensor_is_written_in_place(kernel):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    out = np.zeros_like(A)
    kernel(Foreign(A), Foreign(B), out=Foreign(out))
    np.testing.assert_array_equal(out, A @ B)


def test_threads_may_share_a_kernel(kernel):
    with ThreadPoolExecutor(3) as pool:
        for scale, result in enumerate(pool.map(lambda scale: kernel(A * scale, B), range(12))):
            np.testing.assert_array_equal(result, scale * A @ B)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda kernel: kernel(A[:5], B), r"a has shape \(5, 96\)"),
        (lambda kernel: kernel(A, B.astype("d")), "b is float64"),
        (lambda kernel: kernel(A.tolist(), B), "a is a list"),
        (lambda kernel: kernel(A), "b is missing"),
        (lambda kernel: kernel(A, B, B), "got 3 operands"),
        (lambda kernel: kernel(A, B, out=A[1:]), "out has shape"),
        (lambda kernel: kernel.bind(bb=B), "Did you mean b"),
    ],
)
def test_a_wrong_operand_is_named(kernel, call, message):
    with pytest.raises(ts.OperandError, match=message):
        call(kernel)
