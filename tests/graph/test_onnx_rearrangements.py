"""Copies that are removed and rows that are never computed, with every result compared with ONNX Runtime's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_models import agrees, model, normal, operators, workloads
from onnx_models import setup_function as setup_function

from tilescout.graph import algebra
from tilescout.graph.passes import rearrangements
from tilescout.graph.tensor import Graph, Tensor, constant
from tilescout.graph.transposes import shortened

# As PyTorch's exporter writes it: the keys are transposed between two reshapes.
BLOCK = """
    qp = MatMul(x, wq)  kp = MatMul(x, wk)  vp = MatMul(x, wv)
    q4 = Reshape(qp, heads)  k4 = Reshape(kp, heads)  v4 = Reshape(vp, heads)
    q = Transpose<perm = [0, 2, 1, 3]>(q4)  k = Transpose<perm = [0, 2, 1, 3]>(k4)
    v = Transpose<perm = [0, 2, 1, 3]>(v4)
    k3 = Reshape(k, joined)  kt3 = Transpose<perm = [0, 2, 1]>(k3)  kt = Reshape(kt3, parted)
    s = MatMul(q, kt)  m = Add(s, mask)  p = Softmax(m)  o = MatMul(p, v)
    ot = Transpose<perm = [0, 2, 1, 3]>(o)  of = Reshape(ot, tokens)  op = MatMul(of, wo)  r = Add(op, x)
    n = LayerNormalization(r, gain)  t = Tanh(n)  z = Add(t, r)
"""
LOWEST = np.finfo(np.float32).min


def integers(**lists):
    return {name: np.array(values) for name, values in lists.items()}


def block(mask, ending="y = Identity(z)", shape="2, 5, 8", **more):
    weights = {name: normal(8, 8, scale=0.3 + number / 20) for number, name in enumerate(("wq", "wk", "wv", "wo"))}
    shapes = integers(heads=[2, 5, 2, 4], joined=[4, 5, 4], parted=[2, 2, 4, 5], tokens=[2, 5, 8], **more)
    signature = f"(float[2, 5, 8] x) => (float[{shape}] y)"
    proto = model(signature, BLOCK + ending, mask=np.float32(mask), gain=normal(8), **weights, **shapes)
    return agrees(proto, {"x": normal(2, 5, 8)})


@pytest.mark.parametrize(
    ("mask", "form"),
    [
        (np.zeros((5, 5)), (False, False)),
        (np.where(np.tri(5), 0, LOWEST), (False, True)),
        (np.where(np.tri(5), 0, -3), ("add", False)),
    ],
)
def test_attention_needs_no_copy_and_no_mask_that_it_can_do_without(mask, form):
    compiled = block(mask)
    assert "copy" not in operators(compiled)
    assert [(work.mask, work.causal) for work in workloads(compiled) if work.op == "attention"] == [form]


def test_tokens_that_nothing_reads_are_only_keys():
    compiled = block(normal(5, 5), "y = Slice(z, start, end, axis)", "2, 2, 8", start=[2], end=[4], axis=[1])
    works = workloads(compiled)
    assert sorted(work.m for work in works if work.op == "matmul") == [4, 4, 10, 10]
    assert [(work.q_len, work.kv_len) for work in works if work.op == "attention"] == [(2, 5)]


def test_a_causal_query_keeps_its_place():
    compiled = block(np.where(np.tri(5), 0, LOWEST), "y = Gather<axis = 1>(z, index)", "2, 8", index=1)
    assert sorted(work.m for work in workloads(compiled) if work.op == "matmul") == [2, 10, 10, 10]


def test_a_shifted_window_is_one_gather():
    body = """
        a = Slice(x, one, four, one)  b = Slice(x, zero, one, one)  c = Concat<axis = 1>(a, b)
        d = Reshape(c, windows)  e = Transpose<perm = [0, 2, 1, 3, 4]>(d)  y = Reshape(e, tokens)
    """
    constants = integers(zero=[0], one=[1], four=[4], windows=[2, 2, 2, 2, 16], tokens=[4, 4, 16])
    proto = model("(float[1, 4, 4, 16] x) => (float[4, 4, 16] y)", body, **constants)
    assert operators(agrees(proto, {"x": normal(1, 4, 4, 16)})) == ["gather"]


def test_tokens_are_resized_as_the_image_that_they_are():
    body = """
        t = Transpose<perm = [0, 2, 1]>(x)  i = Reshape(t, image)  r = Resize<mode = "linear">(i, , , sizes)
        y = Transpose<perm = [0, 2, 3, 1]>(r)
    """
    shapes = integers(image=[1, 16, 2, 3], sizes=[1, 16, 4, 6])
    proto = model("(float[1, 6, 16] x) => (float[1, 4, 6, 16] y)", body, **shapes)
    assert "copy" not in operators(agrees(proto, {"x": normal(1, 6, 16)}))


def test_rotated_and_repeated_heads_stay_where_they_are():
    def rotated(name):
        return f"""{name}t = Transpose<perm = [0, 2, 1, 3]>({name})
            {name}a = Slice({name}t, zero, four, last)  {name}b = Slice({name}t, four, eight, last)
            {name}n = Neg({name}b)  {name}c = Concat<axis = -1>({name}n, {name}a)
            {name}s = Mul({name}c, sine)  {name}d = Mul({name}t, cosine)  {name}r = Add({name}d, {name}s)"""

    body = f"""{rotated("q")} {rotated("k")}  vt = Transpose<perm = [0, 2, 1, 3]>(v)
        ku = Unsqueeze(kr, two)  ke = Expand(ku, repeated)  kf = Reshape(ke, heads)
        vu = Unsqueeze(vt, two)  ve = Expand(vu, repeated)  vf = Reshape(ve, heads)
        kx = Transpose<perm = [0, 1, 3, 2]>(kf)  s = MatMul(qr, kx)  p = Softmax(s)  o = MatMul(p, vf)
        y = Transpose<perm = [0, 2, 1, 3]>(o)"""
    constants = integers(zero=[0], two=[2], four=[4], eight=[8], last=[3], repeated=[1, 2, 2, 5, 8], heads=[1, 4, 5, 8])
    signature = "(float[1, 5, 4, 8] q, float[1, 5, 2, 8] k, float[1, 5, 2, 8] v) => (float[1, 5, 4, 8] y)"
    proto = model(signature, body, sine=np.sin(normal(5, 8)), cosine=np.cos(normal(5, 8)), **constants)
    compiled = agrees(proto, {"q": normal(1, 5, 4, 8), "k": normal(1, 5, 2, 8), "v": normal(1, 5, 2, 8, scale=2)})
    assert len(compiled.layers) == 3
    assert [work.kv_heads for work in workloads(compiled)] == [2]


def value(tensor, x):
    if tensor.op in ("input", "constant"):
        return x if tensor.op == "input" else tensor.data
    first, *rest = (value(each, x) for each in tensor.inputs)
    if tensor.op == "view":
        return algebra.view(constant(first), tensor.shape, tensor["picks"]).data
    if tensor.op == "kernel":
        return first.reshape(-1, tensor["work"].inner)[rest[0]].reshape(tensor.shape)
    if tensor.op == "concat":
        return np.concatenate([first, *rest], tensor["axis"])
    return first.reshape(tensor.shape) if tensor.op == "reshape" else first + rest[0]


@settings(max_examples=150)
@given(st.data())
def test_any_chain_of_moves_keeps_its_values(data):
    expected = x = np.arange(12 * 32).reshape(2, 6, 32)
    tensor = Tensor("input", (), x.shape, "int64")
    for move in data.draw(st.lists(st.sampled_from(["transpose", "reshape", "roll", "add"]), min_size=2, max_size=7)):
        if move == "transpose":
            order = data.draw(st.permutations(range(tensor.rank)))
            tensor, expected = algebra.transpose(tensor, order), expected.transpose(order)
        elif move == "reshape":
            shape = data.draw(st.sampled_from([(12, 32), (3, 4, 32), (2, 1, 6, 32), (6, 2, 2, 16), (32, 6, 2), (384,)]))
            tensor, expected = algebra.reshape(tensor, shape), expected.reshape(shape)
        elif move == "roll":
            parts = [algebra.narrow(tensor, 0, each) for each in (range(1, tensor.shape[0]), range(1))]
            tensor, expected = algebra.concat(parts, 0), np.roll(expected, -1, 0)
        else:
            bias = np.arange(tensor.shape[-1]) + 1000
            tensor, expected = algebra.apply("add", tensor, constant(bias)), expected + bias
    graph = Graph(outputs={"y": tensor})
    for each in graph.order():
        if (equal := shortened(each) or rearrangements.sunk(each)) is not None:
            each.become(Tensor("reshape", (equal,), each.shape, each.dtype) if equal.op == "input" else equal)
    rearrangements.gather_rows(graph)
    np.testing.assert_array_equal(value(tensor, x), expected)
