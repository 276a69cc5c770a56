"""Inputs on which an operator's obvious formula, or its obvious code, goes wrong."""

from fractions import Fraction

import numpy as np
import onnx
import pytest
from onnx_models import agrees, model, normal, random, reference, workloads
from onnx_models import setup_function as setup_function
from scipy import special
from single_nodes import PLACES, Case, assert_cases, model_of, run, type_of

import tilescout as ts
from tilescout.graph.onnx.converters import relax

f16, f32 = np.float16, np.float32


def as_onnx_runtime(cases, opset=22, absolute=1e-5):
    """Fill in what is expected."""
    for case, expected in zip(cases, reference(*model_of(cases, opset)).values(), strict=True):
        case.expected, case.absolute = expected, absolute
    return cases


def standardised(x, axes, epsilon=1e-5):
    x = x.astype(float)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


@pytest.mark.parametrize("place", PLACES)
def test_formulas_that_overflow_or_cancel(place):
    tens, hundreds = np.full((1, 768), 10, f16), np.full((1, 768), 100, f16)
    cases = [
        Case("Softplus", [f32([89, -89, -20])], f32([89, 0, 2.0611537e-9])),
        Case("ReduceLogSumExp", [f32([-1000, -1001])], f32([-999.68674])),
        Case("ReduceL2", [tens], f16([[277.2]])),
        Case("ReduceL2", [f32([3e30, 4e30])], f32([5e30])),
        Case("ReduceMean", [hundreds], f16([[100]])),
        Case("ReduceMean", [np.int32([2**31 - 1] * 3)], np.int32([2**31 - 1])),
        Case("ReduceMean", [np.int32([[[1, 2]], [[2, 3]]]), [0, 2]], np.int32([[[2]]])),
        Case("ReduceLogSum", [hundreds], f16([[np.log(76800)]])),
        Case("LpNormalization", [tens], np.full((1, 768), 768**-0.5, f16)),
        Case("LpNormalization", [hundreds], np.full((1, 768), 1 / 768, f16), {"p": 1}),
        Case("Mean", [f16([6e4]), f16([6e4])], f16([6e4])),
        Case("ArgMax", [np.zeros(4, np.uint8)], np.int64([0])),
        Case("ArgMax", [f32([-np.inf] * 4)], np.int64([0])),
        Case("ReduceMax", [f32([42, np.nan, 1, 2])], f32([np.nan])),
        Case("ReduceSum", [f32([])], f32([0])),
        Case("Shrink", [np.int8([-5, 1, 5])], np.int8([-3, 0, 3]), {"lambd": 1.5, "bias": 1.5}),
        Case("Erf", [np.int32([-9, 0, 9])], np.int32([-1, 0, 1])),
        Case("Div", [np.int8([100]), np.int8([-128])], np.int8([0])),
        Case("Pow", [np.int64([3]), f32([39]).tolist()], np.int64([3**39])),
        Case("Pow", [f16([-1]), np.int64([2**24 + 1])], f16([-1])),
    ]
    assert_cases(cases, place, 18)


@pytest.mark.parametrize("opset", [18, 21])
@pytest.mark.parametrize("dtype", [f32, np.float64])
def test_normalising_far_from_zero(opset, dtype):
    x = (100 + normal(2, 4, 5, 6, scale=0.01)).astype(dtype)
    gains = np.arange(1, 5 if opset == 21 else 3, dtype=dtype)
    by_channel, ones = np.repeat(gains, 4 // gains.size)[:, None, None], np.ones(6, dtype)
    groups = standardised(x.reshape(2, 2, -1), 2).reshape(x.shape) * by_channel + by_channel
    cases = [
        Case("GroupNormalization", [x, gains, gains], groups, {"num_groups": 2}),
        Case("InstanceNormalization", [x, ones[:4], ones[:4]], standardised(x, (2, 3)) + 1),
        Case("LayerNormalization", [x, ones], standardised(x, 3)),
        Case("MeanVarianceNormalization", [x], standardised(x, (0, 2, 3), 0)),
    ]
    for case in cases:
        case.expected, case.absolute = case.expected.astype(dtype), 1e-2 if dtype is f32 else 1e-6
    assert_cases(cases, opset=opset)


def test_halves_whose_squares_and_sums_overflow():
    x, scores = normal(2, 768, scale=300).astype(f16), normal(9000, 3, scale=30).astype(f16)
    labels, wide = random.integers(0, 3, 9000), x.astype(float)
    loss = -special.log_softmax(scores.astype(float), 1)[range(9000), labels].mean()
    cases = [
        Case("RMSNormalization", [x, np.ones(768, f16)], f16(wide / np.sqrt((wide**2).mean(1, keepdims=True)))),
        Case("SoftmaxCrossEntropyLoss", [scores, labels], f16(loss)),
        Case("NegativeLogLikelihoodLoss", [np.full((9000, 3), -20, f16), labels], f16(20)),
    ]
    assert_cases(cases, opset=23)


def test_gelu_keeps_its_digits_where_it_is_small():
    x = np.linspace(-5.5, 5.5, 4001, dtype=f32)
    np.testing.assert_allclose(run([Case("Gelu", [x])])[0], x * special.ndtr(x.astype(float)), 5e-5)


@pytest.mark.parametrize("place", ["cpu", "emulated", PLACES[-1]])
def test_long_sums(place):
    side = 131 if place == "emulated" else 1021
    image, columns = np.full((1, 1, side, side), 10.1, f32), np.full((side**2, 3), 10.1, f32)
    mean, row = np.full((1, 1, 1, 1), 10.1, f32), np.tile(f32([0, 1]), side**2 // 2)
    cases = [
        Case("GlobalAveragePool", [image], mean),
        Case("AveragePool", [image], mean, {"kernel_shape": [side, side]}),
        Case("ReduceMean", [columns, [0]], np.full((1, 3), 10.1, f32)),
        Case("Softmax", [row], special.softmax(row.astype(float)).astype(f32)),
        Case("LayerNormalization", [row + 10.1, np.ones_like(row)], standardised(row, 0).astype(f32), {}, 1e-4),
    ]
    if place == "cpu":
        cases.append(Case("Einsum", [image], f32([[10.1 * side**2]]), {"equation": "...ij->..."}))
    assert_cases(cases, place)


def test_a_long_average_after_a_convolution():
    body = "c = Conv(x, w) y = GlobalAveragePool(c)"
    proto = model("(float[1, 1, 1024, 1024] x) => (float[1, 2, 1, 1] y)", body, w=np.ones((2, 1, 1, 1), f32))
    np.testing.assert_allclose(ts.compile(proto)(np.full((1, 1, 1024, 1024), 10.1, f32))["y"], 10.1, 1e-5)


def test_nearest_pixels_are_exact():
    half, cases = Fraction(1, 2), []
    places = {"half_pixel": lambda x, ratio: (x + half) * ratio - half, "asymmetric": lambda x, ratio: x * ratio}
    roundings = {"round_prefer_floor": lambda place: -((half - place) // 1), "floor": lambda place: place // 1}
    for old, new in [(14, 19), *random.integers(1, 200, (60, 2)).tolist()]:
        for (rule, place), (mode, rounding) in zip(places.items(), roundings.items(), strict=True):
            pixels = np.clip([rounding(place(x, Fraction(old, new))) for x in range(new)], 0, old - 1)
            options = {"coordinate_transformation_mode": rule, "nearest_mode": mode}
            cases.append(Case("Resize", [np.arange(old), None, None, [new]], pixels, options))
    assert_cases(cases, "folded")


def test_integer_images_are_rounded_and_saturate():
    image = np.uint8([[[[0, 255, 255, 0, 250, 255, 3]]]])
    cubic = [Case("Resize", [x, None, None, [1, 1, 1, 19]], None, {"mode": "cubic"}) for x in (image, f32(image))]
    (floats,) = reference(*model_of(cubic[1:], 19)).values()
    assert floats.max() > 256
    cubic[0].expected = np.clip(floats.round(), 0, 255).astype(np.uint8)
    large = np.full(3, 2**30 + 1, np.int32)
    assert_cases([cubic[0], Case("Resize", [large, None, None, [2]], large[:2], {"mode": "linear"})])


@pytest.mark.parametrize("place", PLACES)
def test_indexing_and_pooling_agree_with_onnx_runtime(place):
    x, volume, rows = normal(3, 4, 5), normal(1, 2, 5, 5, 5), np.int64([[2, -1], [0, 1]])
    picks, repeated = random.integers(-4, 4, (2, 6, 5)), np.int64([[1], [-2], [0]])
    window = {"kernel_shape": [2, 2, 2], "strides": [2, 2, 2], "auto_pad": "SAME_LOWER"}
    cases = [
        Case("OneHot", [picks, [3], f32([2, 5])], None, {"axis": 1}),
        Case("GatherElements", [x, picks], None, {"axis": 1}),
        Case("GatherElements", [np.arange(512)[None], np.arange(128)[None]], None, {"axis": 1}),
        Case("GatherND", [x, rows]),
        Case("GatherND", [x, repeated], None, {"batch_dims": 1}),
        Case("ScatterND", [x, rows, normal(2, 5)]),
        Case("ScatterND", [x > 0, rows, normal(2, 5) > 0]),
        *(Case("ScatterND", [x, repeated, x], None, {"reduction": kind}) for kind in ("add", "mul", "max", "min")),
        Case("ScatterElements", [x, picks, normal(2, 6, 5)], None, {"axis": 1, "reduction": "add"}),
        Case("MaxUnpool", [normal(1, 1, 2), np.int64([[[1, 2]]])], None, {"kernel_shape": [2], "strides": [2]}),
        Case("Trilu", [x, np.array(-1)], None, {"upper": 0}),
        *(Case(op, [volume], None, window) for op in ("MaxPool", "AveragePool", "LpPool")),
    ]
    assert_cases(as_onnx_runtime(cases, 18), place, 18)


def test_operators_through_relax_agree_with_onnx_runtime():
    image, regions = normal(2, 6, 9, 8), f32([[1, 2, 9, 12], [4, 3, 4, 8]])
    cases = [
        Case("RoiAlign", [image, regions, np.int64([1, 0])], None, {"spatial_scale": 0.5, "output_width": 2}),
        Case("MaxRoiPool", [image, np.c_[f32([1, 0]), regions]], None, {"spatial_scale": 0.5, "pooled_shape": [2, 2]}),
        Case("LRN", [image * 30], None, {"size": 3}),
        Case("Einsum", [image, image], None, {"equation": "bcij,bdkj->bik"}),
    ]
    for rule in ("zeros", "border", "reflection"):
        cases.append(Case("GridSample", [image, normal(2, 3, 3, 2)], None, {"padding_mode": rule}))
    assert_cases(as_onnx_runtime(cases, 20), opset=20)


def test_a_result_of_relax_must_be_what_onnx_infers(monkeypatch):
    lower = relax._lower
    monkeypatch.setattr(relax, "_lower", lambda *given: [each.inputs[0] for each in lower(*given)])
    with pytest.raises(ts.ModelError, match=r"Relax makes its output 0 .* ONNX infers float32 \(2,\)"):
        run([Case("Einsum", [normal(2, 3)], None, {"equation": "ij->i"})])


@pytest.mark.parametrize("mask", [(2, 5), (2, 5, 5)])
def test_onnx_runtimes_own_operators(mask):
    body = """
        a, present = com.microsoft.Attention<num_heads=2>(x, w, b, mask) g = com.microsoft.FastGelu(a, row)
        n, , , total = com.microsoft.SkipLayerNormalization(g, x, row, row, row) y = com.microsoft.BiasGelu(n, row)"""
    signature = f"(float[2, 5, 8] x, int32{list(mask)} mask) => (float[] y, float[] present, float[] total)"
    proto = model(signature, body, w=normal(8, 24, scale=0.3), b=normal(24), row=normal(8))
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    agrees(proto, {"x": normal(2, 5, 8), "mask": np.broadcast_to(np.int32([1, 1, 1, 0, 0]), mask).copy()})


@pytest.mark.parametrize("bias", ["", ", row"])
def test_onnx_runtimes_rms_norm_and_quick_gelu(bias):
    body = f"""
        n, , , total = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.25>(x, skip, row{bias})
        p = MatMul(n, w) s = com.microsoft.QuickGelu<alpha=1.0>(p) y = com.microsoft.QuickGelu(s)"""
    signature = "(float[2, 5, 9] x, float[2, 5, 9] skip) => (float[] y, float[] total)"
    proto = model(signature, body, w=normal(9, 7), row=normal(9))
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    compiled = agrees(proto, {"x": normal(2, 5, 9), "skip": normal(2, 5, 9)})
    found = [*workloads(compiled, light=True), *workloads(compiled)]
    assert list(map(str, found)) == [
        "rms_norm:rows=10,columns=9,epsilon=0.25",
        "matmul:m=10,n=7,k=9,const_b=1,act=silu",
    ]


@pytest.mark.parametrize("index", [99, -99, 2**62, -(2**63)])
def test_an_index_out_of_range_is_an_error(index):
    x, indices = normal(1, 1, 2), np.int64([[[0, index]]])
    cases = [
        Case("MaxUnpool", [x, indices], None, {"kernel_shape": [2]}),
        Case("ScatterElements", [x, indices, x], None, {"axis": 2}),
        Case("GatherND", [x, indices]),
        Case("RoiAlign", [normal(1, 1, 4, 4), f32([[0, 0, 2, 2]]), np.int64([index])]),
    ]
    for case in cases[index % 2 :: 2]:
        with pytest.raises(ts.OperandError, match="out of range"):
            run([case])


def test_wild_coordinates_stay_inside_the_image():
    image, wild = normal(1, 1, 4, 4), f32([np.nan, 3e38, -np.inf, 1e10])
    grid = np.stack(np.meshgrid(wild, wild), -1)[None]
    rules = ("zeros", "border", "reflection")
    zeros, *others = run([Case("GridSample", [image, grid], None, {"padding_mode": rule}) for rule in rules])
    assert not zeros.any()
    assert np.abs(others).max() <= np.abs(image).max()
    for case in (
        Case("RoiAlign", [image, wild[None], np.int64([0])]),
        Case("MaxRoiPool", [image, f32([[7, 0, 0, 2, 2]])], None, {"pooled_shape": [1, 1]}),
    ):
        with pytest.raises(ts.OperandError, match="out of range"):
            run([case])


def test_old_opsets():
    x, row, plane = normal(2, 3, 3), normal(3), 1 + normal(3, 3) ** 2
    binary = {"Add": np.add, "Sub": np.subtract, "Div": np.divide, "Less": np.less}
    cases = [Case(op, [x, row], f(x, row[:, None]), {"broadcast": 1, "axis": 1}) for op, f in binary.items()]
    normalised = (x - plane) / np.sqrt(plane + f32(1e-5)) * plane + plane
    cases += [
        Case("PRelu", [x, row], np.where(x < 0, x * row[:, None], x)),
        Case("BatchNormalization", [x, *[plane] * 4], normalised, {"spatial": 0, "is_test": 1}, 1e-5),
        Case("LogSoftmax", [x], special.log_softmax(x, (1, 2))),
    ]
    assert_cases(cases, opset=6)


def test_a_branch_keeps_its_names_to_itself():
    branch = "() => (float[2] z) <float[2] w = {10, 10}> { z = Add(x, w) }"
    body = f"inner = If<then_branch = a {branch}, else_branch = b {branch}>(yes) y = Add(inner, w)"
    proto = model("(float[2] x) => (float[2] y)", body, w=f32([1, 2]), yes=True)
    assert ts.compile(proto)(f32([0, 0]))["y"].tolist() == [11, 12]


@pytest.mark.parametrize(
    "body",
    [
        "a = DequantizeLinear(x, scale, zero) b = DequantizeLinear(w, scale) p = MatMul(a, b)"
        " y = QuantizeLinear(p, step, middle)",
        "y = QLinearMatMul(x, scale, zero, w, scale, none, step, middle)",
    ],
)
def test_a_quantised_sum_too_long_for_int32_is_in_floats(body):
    x, w = np.full((1, 86528), 255, np.uint8), np.tile(np.int8([127, -100]), (86528, 1))
    zeros = {"zero": np.uint8(0), "none": np.int8(0), "middle": np.uint8(128)}
    compiled = ts.compile(model("(uint8[1, 86528] x) => (uint8[1, 2] y)", body, w=w, scale=0.01, step=3e3, **zeros))
    assert [work.dtype for work in workloads(compiled)] == ["float32"]
    np.testing.assert_array_equal(compiled(x)["y"], np.rint(x.astype(float) @ w * 1e-4 / 3e3) + 128)


@pytest.mark.parametrize("dtype", [f32, np.uint8])
def test_a_resize_passes_the_check_of_the_whole_model(dtype):
    image = random.integers(0, 256, (1, 2, 14, 14)).astype(dtype)
    modes = ("nearest", "linear", "cubic")
    nearest, *_ = run([Case("Resize", [image, None, None, [1, 2, 19, 19]], None, {"mode": mode}) for mode in modes])
    # Pixel 9 lies exactly between 6 and 7.
    assert nearest[0, 0, 9, 9] == image[0, 0, 6, 6]


def test_a_range_of_vectors_folds_and_a_random_draw_does_not():
    assert_cases([Case("Range", [np.int64([each]) for each in (1, 6, 2)], np.int64([1, 3, 5]))], "folded")
    with pytest.raises(ts.ModelError, match="Bernoulli"):
        run([Case("Bernoulli", [f32([0.5] * 9)])], "folded")


@pytest.mark.parametrize("place", ["cpu", "folded"])
def test_halves_that_leave_their_range_midway(place):
    near, statistics = f16([[[299, 300.25, 301]]]), [f16([1]), f16([0]), f16([300])]
    hundreds, bias = np.full((2, 64), 100, f16), f16([1, 2])
    cases = [
        Case("BatchNormalization", [near, *statistics, f16([0])], f16([[[-316.2, 79.06, 316.2]]])),
        Case("BatchNormalization", [near, *statistics, f16([0.49])], f16([[[-1, 0.25, 1]]]) / f16(0.7)),
        Case("Gemm", [hundreds, hundreds, bias], f16([[642, 644]] * 2), {"alpha": 1e-3, "beta": 2.0, "transB": 1}),
    ]
    assert_cases(cases, place)


def test_convolving_no_images():
    images, weight = np.zeros((0, 2, 4, 4), f32), normal(2, 2, 3, 3)
    cases = [
        Case("Conv", [images, weight, normal(2)], np.zeros((0, 2, 2, 2), f32)),
        Case("ConvTranspose", [images, weight], np.zeros((0, 2, 6, 6), f32)),
    ]
    assert_cases(cases)


def test_nearest_pixels_in_old_opsets():
    image, scales = normal(1, 1, 7, 9), ([1, 1, 0.6, 0.4], [1, 1, 0.75, 1.5])
    cases = [Case("Resize", [image, list(f32(each))]) for each in scales]
    assert_cases(as_onnx_runtime(cases, 10), opset=10)
    rule = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    cases = [Case("Resize", [image, [f32(0)] * 8, list(f32(scales[1]))], None, rule)]
    assert_cases(as_onnx_runtime(cases, 11), opset=11)


def test_attention_with_no_queries_or_no_keys():
    some, none = normal(1, 2, 3, 8), normal(1, 2, 0, 8)
    cases = [Case("Attention", [some, none, none], np.zeros_like(some)), Case("Attention", [none, some, some], none)]
    assert_cases(cases, opset=23)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("Add", [f32([1]), np.int64([1])]), "must have one type, not float32 and int64"),
        (Case("Max", [f32([1]), f32([1]), np.float64([1])]), "must have one type, not float32 and float64"),
        (Case("ScatterND", [f32([1]), np.int64([[0]]), f16([1])]), "must have one type, not float32 and float16"),
        (Case("Where", [f32([1])] * 3), "input 0 is float32, which Where does not take"),
        (Case("Div", [np.bool_([1])] * 2), "input 0 is bool, which Div does not take"),
        (Case("QuantizeLinear", [f32([1])] * 3), "bytes or other integers, not float32"),
        (Case("DequantizeLinear", [f32([1])] * 2), "bytes or other integers, not float32"),
        (Case("Split", [f32([1, 2]), [5]]), "do not split an axis of 2"),
        (Case("MaxPool", [f32([[[1, 2]]])], None, {"kernel_shape": [1], "pads": [-1, 0]}), "must not be negative"),
    ],
)
def test_an_invalid_node_is_refused_with_the_reason(case, reason):
    with pytest.raises(ts.ModelError, match=f"the {case.op} node y0 .*{reason}"):
        run([case])


def test_a_long_sum_in_a_convolution_of_volumes():
    flat = np.full((1, 64, 16, 16, 16), 10.1, f32)
    assert_cases([Case("Conv", [flat, np.ones_like(flat)], np.full((1,) * 5, 10.1 * flat.size, f32))])


@pytest.mark.parametrize("place", PLACES)
def test_means_and_norms_whose_sums_overflow(place):
    big = 2**62
    rows = np.int64([[big + 1, big + 2, big + 4], [-big, -big, -big - 2], [6, -1, -1], [-6, 1, 1], [2**63 - 1] * 3])
    cases = [
        Case("ReduceMean", [np.full(300, 3e38, f32)], f32([3e38])),
        Case("ReduceMean", [np.full(3, 1.7e308)], np.float64([1.7e308])),
        Case("GlobalAveragePool", [np.full((1, 2, 3, 3), -3e38, f32)], np.full((1, 2, 1, 1), -3e38, f32)),
        Case("ReduceMean", [rows, [1]], np.int64([big + 2, -big, 1, -1, 2**63 - 1]), {"keepdims": 0}),
        Case("ReduceMean", [np.uint64([2**64 - 1, 2**64 - 4])], np.uint64([2**64 - 3])),
        # Means of means would round twice.
        Case("ReduceMean", [np.int32([[[0, 1]], [[1, 2]]]), [0, 2]], np.int32([[[1]]])),
        Case("LpPool", [f32([[[3e20, 4e20, 0]]])], f32([[[5e20, 4e20]]]), {"kernel_shape": [2]}),
        Case("LpPool", [f32([[[3e-30, 4e-30]]])], f32([[[5e-30]]]), {"kernel_shape": [2]}),
    ]
    assert_cases(cases, place)


def test_a_scatter_adds_many_updates_to_one_element():
    zeros, places, updates = np.zeros(2, f32), np.zeros(100_000, np.int64), np.full(100_000, 0.1, f32)
    given = {"ScatterElements": places, "ScatterND": places[:, None]}
    assert_cases([Case(op, [zeros, at, updates], f32([1e4, 0]), {"reduction": "add"}) for op, at in given.items()])


@pytest.mark.parametrize("place", PLACES)
def test_a_cast_to_a_half_rounds_once(place):
    cases = []
    for name, step, least in (("float16", 2.0**-10, 2.0**-24), ("bfloat16", 2.0**-7, 2.0**-133)):
        ties = [1 + step / 2, 1 + 1.5 * step, least / 2]
        below, above = [1, 1 + step, 0], [1 + step, 1 + 2 * step, least]
        x = np.outer([1 + 2.0**-45, 1 - 2.0**-45, -1 - 2.0**-30, 1], ties)
        expected = np.array([above, below, np.negative(above), [1, 1 + 2 * step, 0]]).astype(type_of(name))
        cases.append(Case("Cast", [x], expected, {"to": getattr(onnx.TensorProto, name.upper())}))
    integers, rounded = np.int32([2**30 + 2**22 + 1, 2**30 + 2**22]), f32([2**30 + 2**23, 2**30])
    cases.append(Case("Cast", [integers], rounded.astype(type_of("bfloat16")), {"to": onnx.TensorProto.BFLOAT16}))
    for case, actual in zip(cases, run(cases, place), strict=True):
        np.testing.assert_array_equal(actual.astype(float), case.expected.astype(float))


@pytest.mark.parametrize("size", [1, 2, 4, 9])
def test_local_response_normalization_of_any_size(size):
    x = 30 * normal(2, 6, 3)
    sums = [np.square(x[:, max(0, at - (size - 1) // 2) : at + size // 2 + 1]).sum(1) for at in range(6)]
    assert_cases([Case("LRN", [x], x / (1 + f32(1e-4 / size) * np.stack(sums, 1)) ** f32(0.75), {"size": size})])


def test_grids_with_an_axis_of_one():
    grid, reflecting = 2 * normal(1, 3, 4, 2), {"padding_mode": "reflection", "align_corners": 1}
    cases = [
        Case("AffineGrid", [normal(1, 2, 3), [1, 1, 3, 4]], None, {"align_corners": 1}),
        Case("AffineGrid", [normal(2, 2, 3), [2, 1, 1, 4]]),
        Case("AffineGrid", [normal(1, 3, 4), [1, 1, 2, 1, 3]]),
    ]
    image = normal(1, 2, 1, 5)
    [doubled] = as_onnx_runtime([Case("GridSample", [image.repeat(3, 2), grid], None, reflecting)])
    assert_cases([*as_onnx_runtime(cases), Case("GridSample", [image, grid], doubled.expected, reflecting, 1e-5)])
    with pytest.raises(ts.ModelError, match="an axis of one pixel"):
        run([Case("AffineGrid", [normal(2, 2, 3), [2, 1, 1, 4]], None, {"align_corners": 1})])


def test_pad_and_tile_of_the_first_opset():
    x = normal(2, 3)
    pad = Case("Pad", [x], np.pad(x, ((0, 2), (1, 0)), constant_values=5), {"paddings": [0, 1, 2, 0], "value": 5.0})
    assert_cases([pad, Case("Tile", [x, [f32(2)], [f32(1)]], np.tile(x, (1, 2)))], opset=1)


def test_an_empty_list_of_axes_squeezes_nothing():
    proto = model("(float[1, 3, 1] x) => (float[] y)", "y = Squeeze(x, axes)", axes=np.int64([]))
    assert ts.compile(proto)(normal(1, 3, 1))["y"].shape == (1, 3, 1)


@pytest.mark.parametrize(
    "steps",
    [
        "s = Add(p, c) y = Sub(s, c)",
        "r = Add(p, b) s = Add(r, c) y = Sub(s, c)",
        "r = Add(p, x) s = Add(r, c) y = Sub(s, c)",
        "s = Add(p, given) y = Sub(s, given)",
    ],
)
def test_a_large_constant_that_is_added_and_taken_away_rounds(steps):
    c, x, w, b = f32(1.5 * 2**23), np.rint(8 * normal(5, 8)) / 8, np.rint(8 * normal(8, 8)) / 8, np.full(8, 0.375, f32)
    proto = model("(float[5, 8] x, float given) => (float[5, 8] y)", f"p = MatMul(x, w) {steps}", w=w, b=b, c=c)
    inputs = {"x": x, "given": np.array(c)}
    np.testing.assert_array_equal(ts.compile(proto)(**inputs)["y"], reference(proto, inputs)["y"])


def test_a_scale_that_would_underflow_the_weights_stays_apart():
    body, w = "p = MatMul(x, w) y = Mul(p, scale)", f32(1e-25) * normal(8, 8)
    agrees(model("(float[5, 8] x) => (float[5, 8] y)", body, w=w, scale=1e-25), {"x": f32(1e30) * normal(5, 8)})
