"""TopK, NonMaxSuppression, the scatter of a pillar network and DeformConv, on a CPU and on the GPU's emulator."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_models import agrees, agrees_everywhere, model, normal, operators, random, reference
from onnx_models import setup_function as setup_function

import tilescout as ts


def top_k(shape, k, dtype="float", **attributes):
    settings = ", ".join(f"{name}={value}" for name, value in ({"axis": -1} | attributes).items())
    signature = f"({dtype}{list(shape)} x) => ({dtype}[] values, int64[] indices)".replace("'", "")
    return model(signature, f"values, indices = TopK<{settings}>(x, k)", k=[k])


@pytest.mark.parametrize(
    ("shape", "k", "dtype", "attributes"),
    [((2, 1301), 150, "float", {}), ((3, 70, 2), 5, "float16", {"axis": 1, "largest": 0}), ((130,), 130, "int64", {})],
)
def test_top_k_gives_ties_to_the_earlier(shape, k, dtype, attributes):
    x = np.rint(normal(*shape, scale=9)).astype(dtype.replace("float", "float32") if dtype == "float" else dtype)
    agrees_everywhere(top_k(shape, k, dtype, **attributes), {"x": x}, 0)


@functools.cache
def any_top_k():
    proto = model("(float[n] x, int64[1] k) => (float[] values, int64[] indices)", "values, indices = TopK(x, k)")
    return ts.compile(proto, shapes={"n": "1..2000"})


@given(length=st.integers(1, 2000), share=st.floats(0, 1), scale=st.sampled_from([0.3, 1e4]), seed=st.integers(0, 99))
def test_top_k_of_any_length_takes_nan_for_the_greatest(length, share, scale, seed):
    generator, k = np.random.default_rng(seed), int(length * share**3)
    x = np.rint(scale * generator.standard_normal(length, np.float32))
    x[generator.integers(0, length, 4)] = np.nan, -np.nan, np.inf, -np.inf
    expected = sorted(range(length), key=lambda each: (0, 0) if np.isnan(x[each]) else (1, -x[each]))[:k]
    actual = any_top_k()(x=x, k=np.int64([k]))
    np.testing.assert_equal((actual["indices"], actual["values"]), (expected, x[expected]))


def test_a_k_past_the_end_is_an_error():
    with pytest.raises(ts.ModelError, match="k, which is 4, to be at most 3"):
        ts.compile(top_k((3,), 4))
    with pytest.raises(ts.OperandError, match=r"values.k is 4"):
        any_top_k()(x=normal(3), k=np.int64([4]))


def boxes_and_scores(images, classes, count):
    """Some boxes have their corners swapped, one is empty and one is NaN. Many scores tie."""
    corners = random.integers(0, 40, (images, count, 2)).astype(np.float32)
    boxes = np.concatenate([corners, corners + random.integers(-3, 15, corners.shape, np.int8)], 2)
    boxes[0, 3, 1], boxes[0, 4, 2:] = np.nan, boxes[0, 4, :2]
    return {"boxes": boxes, "scores": np.round(random.random((images, classes, count), np.float32), 2)}


@pytest.mark.parametrize(("operands", "centred", "limit"), [("limit, iou, least", 0, 45), ("limit, iou", 1, 2**63 - 1)])
def test_suppression_keeps_what_onnx_runtime_does(operands, centred, limit):
    body = f"kept = NonMaxSuppression<center_point_box={centred}>(boxes, scores, {operands})"
    numbers = {"limit": [limit], "iou": np.float32([0.25]), "least": np.float32([0.2])}
    inputs = boxes_and_scores(2, 2, 150)
    if not centred:
        inputs["scores"][0, 0, 5] = np.nan
    proto = model("(float[2, 150, 4] boxes, float[2, 2, 150] scores) => (int64[n, 3] kept)", body, **numbers)
    agrees_everywhere(proto, inputs, 0)


def test_layers_after_suppression_take_as_many_rows_as_it_kept():
    body = """kept = NonMaxSuppression(boxes, scores, limit, iou, least) which = Gather<axis=1>(kept, two)
        image = Squeeze(boxes, zero) found = Gather(image, which) y = MatMul(found, w) total = ReduceSum(found)
        flat = Reshape(scores, rest) own = Gather(flat, which) count = Shape(own) k = Min(count, five)
        best, order = TopK(own, k)"""
    numbers = {
        "limit": [20],
        "iou": np.float32([0.5]),
        "two": 2,
        "zero": [0],
        "rest": [-1],
        "five": [5],
        "w": normal(4, 3),
    }
    outputs = "(float[n, 3] y, float[1, 1] total, float[k] best, int64[k] order)"
    proto = model(f"(float[1, 60, 4] boxes, float[1, 1, 60] scores, float[1] least) => {outputs}", body, **numbers)
    compiled, inputs = ts.compile(proto), boxes_and_scores(1, 1, 60)
    inputs["boxes"] = np.nan_to_num(inputs["boxes"])
    assert compiled.checked.startswith("every layer")
    lengths = []
    for least in (0, 2, np.unique(inputs["scores"])[-2]):
        actual = compiled(**(feeds := inputs | {"least": np.float32([least])}))
        for name, expected in reference(proto, feeds).items():
            np.testing.assert_allclose(actual[name], expected, 1e-5, 1e-4, err_msg=name, strict=True)
        lengths.append(len(actual["y"]))
    assert lengths[:2] == [20, 0] and 0 < lengths[2] < 5


def test_a_layer_that_needs_more_rows_than_were_kept_says_so():
    body = """kept = NonMaxSuppression(boxes, scores, limit, iou, least) which = Gather<axis=1>(kept, two)
        highest, order = TopK(which, two_of_them)"""
    numbers = {"limit": [9], "iou": np.float32([1]), "least": np.float32([50]), "two": 2, "two_of_them": [2]}
    compiled = ts.compile(model("(float[1, 6, 4] boxes, float[1, 1, 6] scores) => (int64[2] highest)", body, **numbers))
    assert "the sample inputs are refused" in compiled.checked
    boxes, scores = normal(1, 6, 4), np.float32([[[60, 0, 70, 80, 0, 0]]])
    assert compiled(boxes=boxes, scores=scores)["highest"].tolist() == [3, 2]
    with pytest.raises(ts.OperandError, match=r"to be at most kept.kept .* but kept.kept is 1"):
        compiled(boxes=boxes, scores=scores - 25)


PILLARS = {
    "elements": "where = Expand(cell, both) filled = ScatterElements<axis=1>(canvas, where, x)",
    "pairs": """wide = Expand(cell, both) second = Unsqueeze(wide, last) where = Concat<axis=2>(first, second)
        filled = ScatterND(canvas, where, x)""",
    "rows": """where = Unsqueeze(cell, last) turned = Transpose(canvas) rows = Transpose(x)
        put = ScatterND(turned, where, rows) filled = Transpose(put)""",
}


@pytest.mark.parametrize("spelling", PILLARS)
def test_pillars_are_scattered_as_rows_of_a_channels_last_image(spelling):
    body = f"{PILLARS[spelling]} image = Reshape(filled, whole) y = Conv(image, w)"
    numbers = {"both": [8, 50], "last": [-1], "whole": [1, 8, 9, 10], "canvas": np.zeros((8, 90), np.float32)}
    numbers |= {"first": np.tile(np.arange(8)[:, None, None], (1, 50, 1)), "w": normal(4, 8, 1, 1)}
    proto = model("(int64[50] cell, float[8, 50] x) => (float[1, 4, 9, 10] y)", body, **numbers)
    compiled = agrees(proto, {"cell": random.integers(-90, 90, 50), "x": normal(8, 50)})
    assert operators(compiled)[-3:-1] == ["scatter", "conv2d"]
    (step,) = (each for each in compiled._plan.steps if each.about["op"] == "scatter")
    assert [each.size for each in step.arguments] == [50, 8 * 50, 8 * 90]


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_updates_to_one_place_are_taken_in_order(reduction):
    body = f'where = Expand(cell, shape) y = ScatterElements<axis=1, reduction="{reduction}">(x, where, updates)'
    signature = "(float[2, 9, 3] x, int64[200, 1] cell, float[2, 200, 3] updates) => (float[2, 9, 3] y)"
    inputs = {"x": normal(2, 9, 3), "cell": random.integers(-4, 4, (200, 1)), "updates": normal(2, 200, 3)}
    agrees_everywhere(model(signature, body, shape=[2, 200, 3]), inputs, 0)


@pytest.mark.parametrize(
    ("channels", "columns", "groups", "offset_groups", "masked"), [(48, 21, 1, 2, True), (6, 8, 2, 3, False)]
)
def test_a_deformable_convolution_is_one_layer(channels, columns, groups, offset_groups, masked):
    window = f"group={groups}, offset_group={offset_groups}, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1]"
    inputs = {"x": normal(2, channels, 7, 8), "offsets": normal(2, 12 * offset_groups, 4, 7, scale=2)}
    inputs |= {"mask": normal(2, 6 * offset_groups, 4, 7)} if masked else {}
    inputs["offsets"][0, 0, 0, :3] = 1e9, -1e9, 0
    declared = ", ".join(f"float{list(each.shape)} {name}" for name, each in inputs.items())
    body = f"y = DeformConv<{window}>(x, w, offsets, b{', mask' * masked})"
    proto = model(
        f"({declared}) => (float[] y)", body, 19, w=normal(columns, channels // groups, 3, 2), b=normal(columns)
    )
    assert operators(agrees_everywhere(proto, inputs)).count("deform_conv") == 1
