"""Small ONNX models, written as exporters write them, and ONNX Runtime to compare with."""

import emulated_layers
import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import tilescout as ts

random = np.random.default_rng(0)


def setup_function():
    """A test module that imports this draws the same numbers in each test, whichever tests ran before."""
    random.bit_generator.state = np.random.default_rng(0).bit_generator.state


def normal(*shape, scale=1.0):
    return (random.standard_normal(shape) * scale).astype(np.float32)


def model(signature, body, opset=17, **weights):
    """From ONNX's text form. Python's floats become float32, and its integers int64."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> model {signature} {{ {body} }}')
    for name, value in weights.items():
        array = np.asarray(value, np.float32 if type(value) is float else None)
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    return proto


def weightless(signature, body, opset=17, **shapes):
    """Each weight names a file that does not exist."""
    proto = model(signature, body, opset)
    for name, shape in shapes.items():
        weight = proto.graph.initializer.add(name=name, dims=shape, data_type=onnx.TensorProto.FLOAT)
        weight.data_location = onnx.TensorProto.EXTERNAL
        weight.external_data.add(key="location", value="absent")
    return proto


def reference(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))


def agrees(proto, inputs, tolerance=2e-5, **options):
    """Compile, compare every output with ONNX Runtime's relative to its largest value, and return the model."""
    compiled = ts.compile(proto, shapes={name: array.shape for name, array in inputs.items()}, **options)
    assert_same(compiled(**inputs), reference(proto, inputs), tolerance)
    return compiled


def agrees_everywhere(proto, inputs, tolerance=2e-5):
    """So do its CUDA kernels on the emulator, and the references of its workloads, which fold constant inputs."""
    expected, folded = reference(proto, inputs), onnx.ModelProto.FromString(proto.SerializeToString())
    del folded.graph.input[:]
    folded.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in inputs.items())
    assert_same(emulated_layers.run(proto, inputs), expected, tolerance)
    assert_same(emulated_layers.run(folded, {}), expected, tolerance)
    return agrees(proto, inputs, tolerance)


def assert_same(actual, results, tolerance):
    for name, expected in results.items():
        assert (actual[name].shape, actual[name].dtype) == (expected.shape, expected.dtype), name
        wanted = expected.astype(np.float64)
        reach = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(actual[name].astype(np.float64), wanted, 0, tolerance * reach, err_msg=name)


def operators(compiled):
    return [layer["op"] for layer in compiled.layers]


def workloads(compiled, light=False):
    """The products and attentions or, with `light`, the norms and softmaxes."""
    works = (ts.workload(layer["workload"]) for layer in compiled.layers if layer["workload"])
    return [work for work in works if work.light == light]


def encoder():
    """One layer of BERT, with attention, GELU and LayerNorm spelt out, and inputs with padding."""
    projections = "".join(
        f"""{x}0 = MatMul(embedded, w{x}) {x}1 = Add(b{x}, {x}0) {x}2 = Reshape({x}1, heads)
        {x} = Transpose<perm=[0, 2, {order}]>({x}2) """
        for x, order in (("q", "1, 3"), ("k", "3, 1"), ("v", "1, 3"))
    )
    body = f"""
        embedded = Gather(table, ids)
        shape = Shape(ids) heads = Concat<axis=0>(shape, head_shape) merged = Concat<axis=0>(shape, rest)
        m0 = Unsqueeze(mask, mask_axes) m1 = Cast<to=1>(m0) m2 = Sub(one, m1) bias = Mul(m2, lowest)
        {projections}
        s0 = MatMul(q, k) s1 = Div(s0, four) s2 = Add(s1, bias) p = Softmax<axis=3>(s2) c0 = MatMul(p, v)
        c1 = Transpose<perm=[0, 2, 1, 3]>(c0) context = Reshape(c1, merged)
        d0 = MatMul(context, wd) d1 = Add(bd, d0) x = Add(d1, embedded)
        mean = ReduceMean<axes=[-1]>(x) centred = Sub(x, mean) square = Pow(centred, two)
        variance = ReduceMean<axes=[-1]>(square) safe = Add(variance, epsilon) deviation = Sqrt(safe)
        n0 = Div(centred, deviation) n1 = Mul(n0, gamma) normal = Add(n1, beta)
        u0 = MatMul(normal, wu) u = Add(bu, u0)
        g0 = Div(u, root) g1 = Erf(g0) g2 = Add(g1, one) g3 = Mul(u, g2) y = Mul(g3, half)"""
    weights = {f"w{x}": normal(48, 48, scale=0.15) for x in "qkvd"} | {f"b{x}": normal(48) for x in "qkvd"}
    weights |= {
        "table": normal(50, 48),
        "gamma": normal(48),
        "beta": normal(48),
        "wu": normal(48, 70),
        "bu": normal(70),
    }
    numbers = {"one": 1.0, "two": 2.0, "four": 4.0, "half": 0.5, "root": 2**0.5, "epsilon": 1e-12, "lowest": -3.4e38}
    shapes = {"head_shape": [3, 16], "rest": [-1], "mask_axes": [1, 2]}
    signature = "(int64[batch, length] ids, int64[batch, length] mask) => (float[batch, length, 70] y)"
    inputs = {"ids": random.integers(0, 50, (2, 21)), "mask": (np.arange(21) < np.array([[21], [9]])).astype(np.int64)}
    return model(signature, body, **weights, **numbers, **shapes), inputs


def classifier():
    """A stem, a residual block and a head, as ResNet has them."""
    body = """
        c0 = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w0) n0 = BatchNormalization(c0, scale, shift, mean, variance)
        r0 = Relu(n0) pooled = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(r0)
        c1 = Conv(pooled, w1, b1) n1 = BatchNormalization(c1, scale, shift, mean, variance)
        sum = Add(n1, pooled) r1 = Relu(sum) both = Concat<axis=1>(r1, pooled)
        average = GlobalAveragePool(both) flat = Flatten(average) logits = Gemm<transB=1>(flat, w2, b2)
        y = Softmax(logits)"""
    weights = {"w0": normal(20, 3, 3, 3, scale=0.2), "w1": normal(20, 20, 1, 1, scale=0.2), "b1": normal(20)}
    weights |= {name: normal(20) for name in ("scale", "shift", "mean")} | {"variance": 1 + normal(20) ** 2}
    weights |= {"w2": normal(7, 40, scale=0.1), "b2": normal(7)}
    return model("(float[N, 3, 18, 22] x) => (float[N, 7] y)", body, **weights), {"x": normal(2, 3, 18, 22)}


def dynamically_quantised():
    """A layer as ONNX Runtime's quantize_dynamic writes it."""
    body = """
        q, scale, zero = DynamicQuantizeLinear(x) scales = Mul(scale, w_scale) sums = MatMulInteger(q, w, zero, w_zero)
        floats = Cast<to=1>(sums) scaled = Mul(floats, scales) biased = Add(bias, scaled) y = Relu(biased)"""
    weights = {"w": random.integers(-64, 65, (90, 40), np.int8), "w_zero": np.zeros(40, np.int8), "bias": normal(40)}
    proto = model("(float[2, 33, 90] x) => (float[2, 33, 40] y)", body, w_scale=normal(40) ** 2 / 100, **weights)
    return proto, {"x": normal(2, 33, 90) + 0.7}


def upsampler():
    """Halves, a transposed convolution, and a product with a transpose that is not constant."""
    body = """
        c = Conv<pads=[1, 1, 1, 1]>(x, w0, b) r = Relu(c) up = ConvTranspose<strides=[2, 2]>(r, w1) gate = Sigmoid(up)
        turned = Transpose<perm=[0, 1, 3, 2]>(gate) y = MatMul(up, turned)"""
    weights = {"w0": normal(32, 16, 3, 3, scale=0.1), "b": normal(32), "w1": normal(32, 4, 2, 2, scale=0.2)}
    halves = {name: value.astype(np.float16) for name, value in weights.items()}
    proto = model("(float16[1, 16, 9, 8] x) => (float16[1, 4, 18, 18] y)", body, **halves)
    return proto, {"x": normal(1, 16, 9, 8).astype(np.float16)}


def long_tail():
    """Operators that go through Relax, through ONNX's own definitions, and through the other converters."""
    body = """
        best = ArgMax<axis=1>(x) local = LRN<size=3>(x) pairs = Einsum<equation="abcd,abef->abce">(local, x)
        angle = Atan(pairs) elu = Elu(angle)
        wide = Resize<mode="linear">(elu, , scales)
        half = Cast<to=10>(wide) again = Cast<to=1>(half) positive = Greater(x, zero) y = Tanh(again)"""
    signature = "(float[1, 5, 6, 7] x) => (int64[a, b, c, d] best, float[a, e, f, g] y, bool[1, 5, 6, 7] positive)"
    return model(signature, body, 18, scales=np.float32([1, 1, 2, 1.5]), zero=0.0), {"x": normal(1, 5, 6, 7)}


def decoder(dtype=np.float32):
    """One step of one layer of Llama: rotary positions, four heads on two of keys, and a cache that Concat extends."""

    def heads(x):
        return f"{x}0 = MatMul(x, w{x}) {x}1 = Reshape({x}0, split) {x} = Transpose<perm=[0, 2, 1, 3]>({x}1) "

    def rotated(x):
        return f"""{x}2 = Slice({x}, zero, half, three) {x}3 = Slice({x}, half, end, three) {x}4 = Neg({x}3)
            {x}5 = Concat<axis=3>({x}4, {x}2) {x}6 = Mul({x}, cos) {x}7 = Mul({x}5, sin) {x}8 = Add({x}6, {x}7) """

    def repeated(x, new):
        return f"""present_{x} = Concat<axis=2>(past_{x}, {new}) {x}a = Unsqueeze(present_{x}, two)
            {x}b = Expand({x}a, twice) {x}c = Reshape({x}b, grouped) """

    body = f"""
        x = Gather(table, ids)
        shape = Shape(ids) split = Concat<axis=0>(shape, head) whole = Concat<axis=0>(shape, rest)
        past = Shape<start=2, end=3>(past_k) length = Shape<start=1>(ids) total = Add(past, length)
        batch = Shape<end=1>(ids) grouped = Concat<axis=0>(batch, four, total, dim)
        first = Squeeze(past) last = Squeeze(total) queries = Range(first, last, step) keys = Range(start, last, step)
        cos = Slice(cosines, past, total, zero) sin = Gather(sines, queries)
        {"".join(map(heads, "qkv"))} {rotated("q")} {rotated("k")} {repeated("k", "k8")} {repeated("v", "v")}
        column = Unsqueeze(queries, one) earlier = LessOrEqual(keys, column) given = Unsqueeze(mask, inner)
        seen = And(earlier, given) turned = Transpose<perm=[0, 1, 3, 2]>(kc) s0 = MatMul(q8, turned) s1 = Mul(s0, scale)
        s2 = Where(seen, s1, hidden) p = Softmax(s2) c0 = MatMul(p, vc) c1 = Transpose<perm=[0, 2, 1, 3]>(c0)
        context = Reshape(c1, whole) tied = Transpose(table) logits = MatMul(context, tied)"""
    angles = np.tile(np.outer(np.arange(24), 0.5 ** np.arange(8)), 2)
    weights = {"table": normal(50, 64), "wq": normal(64, 64, scale=0.1), "cosines": np.cos(angles)}
    weights |= {"wk": normal(64, 32, scale=0.1), "wv": normal(64, 32, scale=0.1), "sines": np.sin(angles)}
    weights = {name: np.asarray(x, dtype) for name, x in (weights | {"scale": 0.25, "hidden": -np.inf}).items()}
    weights |= {name: [size] for size, name in enumerate(("zero", "one", "two", "three", "four"))}
    weights |= {"half": [8], "dim": [16], "end": [2**63 - 1], "head": [-1, 16], "rest": [-1], "inner": [1, 2]}
    kind = "float" if dtype == np.float32 else "float16"
    caches = (", ".join(f"{kind}[batch, 2, {size}, 16] {name}_{x}" for x in "kv") for name, size in _CACHES)
    signature = "(int64[batch, length] ids, bool[batch, total] mask, {}) => ({kind}[batch, length, 50] logits, {})"
    return model(signature.format(*caches, kind=kind), body, twice=[1, 1, 2, 1, 1], step=1, start=0, **weights)


_CACHES = (("past", "past"), ("present", "total"))
