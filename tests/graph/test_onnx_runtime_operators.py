"""The operators that ONNX Runtime's optimiser writes, against ONNX Runtime."""

import emulated_layers
import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import agrees, normal, operators, random, reference, workloads

import tilescout as ts
from tilescout.ops.movement import Splice


def single(op, inputs, outputs=("y",), weights=(), dimensions=None, **attributes):
    """A model of one node, and its inputs. One that is None is left out."""
    given = {name: np.asarray(value) for name, value in inputs.items() if value is not None}
    node = helper.make_node(op, [name * (name in given) for name in inputs], outputs, "node", None, "com.microsoft")
    node.attribute.extend(helper.make_attribute(*each) for each in attributes.items())
    feeds = {name: value for name, value in given.items() if name not in weights}
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), (dimensions or {}).get(name, x.shape)
        )
        for name, x in feeds.items()
    ]
    stored = [onnx.numpy_helper.from_array(given[name], name) for name in weights if name in given]
    graph = helper.make_graph([node], op, declared, list(map(helper.make_empty_tensor_value_info, outputs)), stored)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def matches(compiled, proto, inputs, hidden=()):
    expected = reference(proto, inputs)
    for name, actual in compiled(**{name: x for name, x in inputs.items() if name not in hidden}).items():
        np.testing.assert_allclose(actual, expected[name], 1e-4, 1e-4, err_msg=name)
    return expected


HOLES = np.int32([[0, 1, 1, 0, 1, 1, 1], [1, 1, 1, 1, 0, 0, 0]])


@pytest.mark.parametrize(
    ("mask", "attributes"),
    [
        (np.int32([7, 3]), {}),
        (np.int32([7, 5, 2, 0]), {"unidirectional": 1}),
        (HOLES * np.int32([0, 0, 0, 0, 1, 1, 1]), {"unidirectional": 1, "mask_filter_value": -3.4028234663852886e38}),
        (np.stack([np.roll(HOLES, shift, 1) for shift in range(4)], 1), {"scale": 0.2}),
    ],
)
def test_attention_takes_each_kind_of_mask_and_a_past(mask, attributes):
    inputs = {"x": normal(2, 4, 16), "w": normal(16, 48, scale=0.3), "b": normal(48), "mask": mask}
    inputs["past"] = normal(2, 2, 2, 3, 8)
    compiled = agrees(*single("Attention", inputs, ("y", "present"), "wb", num_heads=2, **attributes), threads=1)
    assert [work.op for work in workloads(compiled)] == ["matmul"] * 3 + ["attention"]


def test_multi_head_attention_takes_biases_a_mask_and_a_past():
    inputs = {"q": normal(2, 4, 16), "k": normal(2, 4, 16), "v": normal(2, 4, 16), "b": normal(48), "mask": HOLES}
    inputs |= {"bias": normal(1, 2, 4, 7), "past_k": normal(2, 2, 3, 8), "past_v": normal(2, 2, 3, 8)}
    agrees(*single("MultiHeadAttention", inputs, ("y", "k2", "v2"), "b", num_heads=2, unidirectional=1), threads=1)


@pytest.mark.parametrize("queries", [3, "1..4"])
def test_the_last_unidirectional_query_sees_every_key_of_a_longer_sequence(queries):
    inputs = {"q": normal(2, 3, 16), "k": normal(2, 5, 16), "v": normal(2, 5, 16)}
    dimensions = {"q": (2, "queries", 16)}
    proto, inputs = single("MultiHeadAttention", inputs, dimensions=dimensions, num_heads=2, unidirectional=1)
    matches(ts.compile(proto, shapes={"queries": queries}, threads=1), proto, inputs)


def test_multi_head_attention_unpacks_its_operands():
    packed = normal(2, 5, 2, 3, 8)
    apart = {name: packed[..., number, :].reshape(2, 5, 16) for number, name in enumerate("qkv")}
    expected = reference(*single("MultiHeadAttention", apart, num_heads=2))["y"]
    proto, inputs = single("MultiHeadAttention", {"q": packed}, num_heads=2)
    np.testing.assert_allclose(ts.compile(proto, threads=1)(**inputs)["y"], expected, atol=1e-5)


def grouped(length, past, last, total, packed=False, dimensions=None, **attributes):
    batch, angles = len(last), np.outer(np.arange(40), np.linspace(0.1, 1, 8)).astype(np.float32)
    inputs = {"q": normal(batch, length, 128), "k": None, "v": None}
    if not packed:
        inputs = {"q": normal(batch, length, 64), "k": normal(batch, length, 32), "v": normal(batch, length, 32)}
    inputs |= {"past_k": normal(batch, 2, past, 16), "past_v": normal(batch, 2, past, 16), "last": np.int32(last)}
    inputs |= {"total": np.int32(total), "cos": np.cos(angles), "sin": np.sin(angles)}
    weights = ("cos", "sin") if dimensions else ("cos", "sin", "total")
    attributes |= {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    return single("GroupQueryAttention", inputs, ("y", "present_k", "present_v"), weights, dimensions, **attributes)


@pytest.mark.parametrize(
    ("arguments", "attributes"),
    [
        ((9, 0, [8, 8], 9), {"local_window_size": 4, "softcap": 2.0}),
        ((1, 6, [6, 3], 7, True), {"rotary_interleaved": 1}),
        ((3, 12, [7], 8), {}),
    ],
    ids=["prompt", "uneven step", "past with room"],
)
def test_group_query_attention(arguments, attributes):
    compiled = agrees(*grouped(*arguments, **attributes), threads=1)
    assert [work.kv_heads for work in workloads(compiled)] == [2]


def test_group_query_attention_keeps_its_cache_in_place():
    names = dict.fromkeys(("past_k", "past_v"), (2, 2, "past", 16))
    names |= {"q": (2, "length", 64), "k": (2, "length", 32), "v": (2, "length", 32)}
    proto, _ = grouped(1, 1, [0, 0], 1, dimensions=names)
    state = {"present_k": "past_k", "present_v": "past_v"}
    compiled = ts.compile(proto, shapes={"length": "1..5", "past": "0..20"}, state=state, threads=1)
    assert all(before.memory == after.memory for before, after in compiled._plan.state)
    cache = dict.fromkeys(("past_k", "past_v"), normal(2, 2, 0, 16))
    # In the second sequence two tokens of the prompt turn out to be padding.
    for length, last, total in ((5, [4, 4], 5), (1, [5, 3], 6), (1, [6, 4], 7)):
        inputs = grouped(length, 0, last, total, dimensions=names)[1] | cache
        expected = matches(compiled, proto, inputs, cache)
        cache = {"past_k": expected["present_k"], "past_v": expected["present_v"]}
    with pytest.raises(ts.OperandError, match="total_sequence_length must be"):
        compiled(**{name: x for name, x in inputs.items() if name not in cache})


@pytest.mark.parametrize("past", [4, None])
def test_splice_on_cuda(past):
    work = Splice(sequences=2, heads=3, entry=5, past=past, count=2, length=6, capacity=6, dtype="float32")
    arrays = work.sample_inputs() | {"starts": np.int64([4, 1] if past else [0, -3])}
    np.testing.assert_array_equal(emulated_layers.run_layer(work, arrays.values()), work.reference(arrays))


@pytest.mark.parametrize(
    ("shape", "ids", "attributes"),
    [((2, 3, 32), [[3, 1, 4], [1, 5, 9]], {}), ((2, 2, 3, 24), [4], {"rotary_embedding_dim": 16, "interleaved": 1})],
)
def test_rotary_embedding(shape, ids, attributes):
    inputs = {"x": normal(*shape), "ids": np.int64(ids), "cos": normal(12, 8), "sin": normal(12, 8)}
    agrees(*single("RotaryEmbedding", inputs, weights=("cos", "sin"), num_heads=2, **attributes))


def test_embedding_at_any_length():
    tables = {
        "words": normal(30, 16),
        "places": normal(9, 16),
        "kinds": normal(2, 16),
        "g": normal(16),
        "b": normal(16),
    }
    inputs = {"ids": random.integers(0, 30, (2, 7), np.int32), "segments": HOLES, **tables, "mask": HOLES}
    names = dict.fromkeys(("ids", "segments", "mask"), (2, "length"))
    proto, inputs = single("EmbedLayerNormalization", inputs, ("y", "count", "sum"), tables, names)
    compiled = ts.compile(proto, shapes={"length": "1..9"})
    matches(compiled, proto, inputs)
    assert "layer_norm" in operators(compiled)


def bytes_of(*shape):
    return random.integers(-64, 64, shape, np.int8)


FUSED = {
    "FusedMatMul": lambda: (
        {"a": normal(5, 2, 4), "b": normal(2, 3, 4)},
        {"transBatchA": 1, "transB": 1, "alpha": 0.5},
    ),
    "FusedGemm": lambda: (
        {"a": normal(3, 8), "b": normal(8, 5), "c": normal(5)},
        {"activation": "LeakyRelu", "activation_alpha": 0.3, "alpha": 0.5},
    ),
    "FusedConv": lambda: (
        {"a": normal(1, 4, 3, 3), "b": normal(6, 4, 1, 1), "c": normal(6), "z": normal(1, 6, 3, 3)},
        {"activation": "Clip", "activation_params": [0.0, 2.0]},
    ),
    "DynamicQuantizeMatMul": lambda: ({"a": normal(3, 8), "b": bytes_of(8, 5), "c": normal(5) ** 2}, {}),
    "QAttention": lambda: (
        {"a": bytes_of(1, 3, 8).view(np.uint8), "b": bytes_of(8, 24), "c": normal(24)}
        | {"d": np.float32(0.01), "e": np.float32(0.01)},
        {"num_heads": 2},
    ),
}


@pytest.mark.parametrize("op", FUSED)
def test_fused_products(op):
    inputs, attributes = FUSED[op]()
    agrees(*single(op, inputs, weights="bcde", **attributes), threads=1)
