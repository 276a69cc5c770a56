import emulated_layers
import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import agrees, model, normal, operators, random, reference, setup_function, workloads  # noqa: F401

import tilescout as ts

K, N = 80, 24


def microsoft(signature, body, **weights):
    proto = model(signature, body, 21, **weights)
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return proto


def n_bits(bits=4, zeros=None, level=0, tail="y = Identity(product)", k=K, **more):
    groups = -(-k // 32)
    weights = {"b": random.integers(0, 256, (N, groups, 4 * bits), np.uint8), "scales": normal(N * groups) / 2**bits}
    if zeros:
        packed = random.integers(0, 256, N * -(-groups * bits // 8), np.uint8)
        weights["zeros"] = packed if zeros == "packed" else 8 + normal(N * groups)
    body = f"""product = com.microsoft.MatMulNBits<K={k}, N={N}, bits={bits}, block_size=32, accuracy_level={level}>(
        x, b, scales, {"zeros" if zeros else ""}, , bias) {tail}"""
    return microsoft(f"(float[2, 3, {k}] x) => (float[2, 3, {N}] y)", body, **weights, bias=normal(N), **more)


@pytest.mark.parametrize(("bits", "zeros", "level"), [(4, None, 0), (4, "packed", 4), (8, "packed", 0), (8, None, 4)])
def test_matmul_n_bits_keeps_its_codes_and_takes_the_epilogue(bits, zeros, level):
    proto = n_bits(bits, zeros, level, "scaled = Mul(product, factors) y = Relu(scaled)", factors=normal(N))
    compiled = agrees(proto, {"x": normal(2, 3, K)})
    [work] = workloads(compiled)
    assert (work.weights, work.group, work.weight_zeros) == (f"int{bits}", 32, bool(zeros))
    assert (work.activations, work.bias, work.act) == ("int8" if level else "float", True, "relu")
    assert operators(compiled) == ["matmul"]


@pytest.mark.parametrize(("bits", "zeros", "level"), [(4, "floats", 4), (2, "packed", 0)])
def test_other_forms_of_matmul_n_bits_are_dequantised(bits, zeros, level):
    [work] = workloads(agrees(n_bits(bits, zeros, level), {"x": normal(2, 3, K)}))
    assert work.weights == "none"


def test_weights_of_the_wrong_size_are_refused_by_name():
    proto = n_bits()
    proto.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(normal(7), "scales"))
    with pytest.raises(ts.ModelError, match=r"its scales is float32\[7\], and should hold float32\[24, 3\]"):
        ts.compile(proto)


def blocked(dtype, shape, axis, block, has_zeros):
    limits = ml_dtypes.iinfo(np.dtype(dtype))
    by_block = [-(-size // block) if each == axis else size for each, size in enumerate(shape)]
    codes, zeros = (random.integers(limits.min, limits.max + 1, each).astype(dtype) for each in (shape, by_block))
    node = f"w = DequantizeLinear<axis={axis}, block_size={block}>(q, scales{', zeros' * has_zeros})"
    return node, {"q": codes, "scales": normal(*by_block)} | ({"zeros": zeros} if has_zeros else {})


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "has_zeros", "product", "expected"),
    [
        ("int4", (K, N), 0, False, "MatMul(x, w)", ("int4", False)),
        ("uint4", (N, K), 1, True, "Gemm<transB=1, alpha=0.5>(x, w)", ("int4", True)),
        ("uint8", (K, N), 0, True, "MatMul(x, w)", ("int8", True)),
        ("int8", (K, N), 1, True, "MatMul(x, w)", ("none", False)),
    ],
)
def test_weights_dequantised_by_block_stay_codes_if_the_blocks_lie_along_k(
    dtype, shape, axis, has_zeros, product, expected
):
    node, weights = blocked(dtype, shape, axis, 32 if shape[axis] == K else 5, has_zeros)
    proto = model(f"(float[3, {K}] x) => (float[3, {N}] y)", f"{node} y = {product}", 21, **weights)
    [work] = workloads(agrees(proto, {"x": normal(3, K)}))
    assert (work.weights, work.weight_zeros) == expected


def test_int4_weights_with_a_scale_for_each_column_stay_codes():
    weights = {"q": random.integers(-8, 8, (K, N)).astype("int4"), "scales": normal(N)}
    body = "w = DequantizeLinear<axis=1>(q, scales) y = MatMul(x, w)"
    [work] = workloads(agrees(model(f"(float[{K}] x) => (float[{N}] y)", body, 21, **weights), {"x": normal(K)}))
    assert (work.weights, work.group) == ("int4", 0)


def test_activations_are_quantised_and_dequantised_by_block():
    body = "q = QuantizeLinear<block_size=4>(x, s, z) y = DequantizeLinear<block_size=4>(q, s, z)"
    weights = {"s": normal(3, 3) ** 2 + 0.01, "z": random.integers(-5, 5, (3, 3), np.int8)}
    agrees(model("(float[3, 10] x) => (float[3, 10] y)", body, 21, **weights), {"x": normal(3, 10)})


@pytest.mark.parametrize(("dtype", "has_zeros"), [("uint8", False), ("uint8", True), ("int4", True), ("uint4", False)])
def test_a_quantised_table_is_gathered_without_being_decoded_whole(dtype, has_zeros, tmp_path):
    rows, limits = 4096, ml_dtypes.iinfo(np.dtype(dtype))
    widths = (48, 2) if dtype == "uint8" else (96, 3)
    table, zeros = (random.integers(limits.min, limits.max + 1, (rows, each)).astype(dtype) for each in widths)
    body = f"y = com.microsoft.GatherBlockQuantized<block_size=32>(table, ids, scales{', zeros' * has_zeros})"
    weights = {"table": table, "scales": normal(rows, 3)} | ({"zeros": zeros} if has_zeros else {})
    proto = microsoft("(int64[2, 3] ids) => (float[2, 3, 96] y)", body, **weights)
    agrees(proto, {"ids": random.integers(-rows, rows, (2, 3))}).export(tmp_path / "table.tsk")
    assert (tmp_path / "table.tsk").stat().st_size < rows * 96


@pytest.mark.parametrize(("columns", "scaling"), [((), "tensor"), ((N,), "row")])
def test_float8_factors_are_multiplied_as_they_are(columns, scaling):
    body = """q = QuantizeLinear(x, step, zero) a = DequantizeLinear(q, step, zero)
        w = DequantizeLinear<axis=0>(codes, scales) product = Gemm<transB=1>(a, w, bias) y = Relu(product)"""
    weights = {"codes": normal(N, K).astype("float8_e4m3fn"), "zero": np.zeros((), "float8_e4m3fn"), "bias": normal(N)}
    proto = model(f"(float[3, {K}] x) => (float[3, {N}] y)", body, 21, **weights, step=0.005, scales=normal(*columns))
    [work] = workloads(agrees(proto, {"x": normal(3, K)}))
    assert (work.dtype, work.scaling, work.bias, work.act) == ("float8_e4m3fn", scaling, True, "relu")


@pytest.mark.parametrize("saturate", [0, 1])
def test_values_round_to_the_nearest_float8_on_a_cpu_and_on_a_gpu(saturate):
    exact = np.sort(np.arange(127, dtype="u1").view("float8_e4m3fn").astype("f"))
    ties = np.append((exact[1:] + exact[:-1]) / 2, 464).astype("f")
    x = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 999), [1e9, np.inf, np.nan, 1e-40]])
    x = np.stack([x, -x]).astype("f")
    body = f"q = Cast<to=17, saturate={saturate}>(x) turned = Transpose(q) y = Cast<to=1>(turned)"
    proto = model(f"(float[2, {x.shape[1]}] x) => (float8e4m3fn[a, b] q, float[b, a] y)", body, 21)
    _, expected = ReferenceEvaluator(proto).run(None, {"x": x})
    for results in (ts.compile(proto)(x=x), emulated_layers.run(proto, {"x": x})):
        np.testing.assert_array_equal(results["y"], expected)
        np.testing.assert_array_equal(results["q"].astype("f").T, expected)


def test_a_decoder_merges_the_coded_products_of_one_input():
    nodes = (f"{y} = com.microsoft.MatMulNBits<K=64, N={N}, block_size=32>(x, b{y}, s{y})" for y in "pq")
    weights = {f"b{y}": random.integers(0, 256, (N, 2, 16), np.uint8) for y in "pq"}
    weights |= {f"s{y}": normal(2 * N) for y in "pq"}
    signature = f"(float[m, 64] x, float[t, {N}] past) => (float[m, {N}] y, float[u, {N}] present)"
    proto = microsoft(signature, f"{' '.join(nodes)} y = Mul(p, q) present = Concat<axis=0>(past, y)", **weights)
    compiled = ts.compile(proto, shapes={"m": "1..4", "t": "0..8"}, state={"present": "past"})
    assert [(work.n, work.weights) for work in workloads(compiled)] == [(2 * N, "int4")]
    for x in (normal(1, 64), normal(3, 64)):
        expected = reference(proto, {"x": x, "past": normal(0, N)})["y"]
        np.testing.assert_allclose(compiled.session()(x=x)["y"], expected, rtol=1e-3, atol=1e-2)
