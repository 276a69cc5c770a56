"""Random graphs, in which the passes meet each other: layouts, shared values, epilogues and reused buffers."""

from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_models import agrees, model, normal, setup_function

# Each keeps the shape (2, 6, 6, 6), whose equal axes let a mistaken one go unnoticed by anything but the values.
STEPS = [
    "Y = Conv<pads=[1, 1, 1, 1]>(A, kernel, vector)",
    "Y = Conv<group=6, pads=[1, 1, 1, 1]>(A, depthwise)",
    "Y = MatMul(A, matrix)",
    "Y_ = Tanh(B) Y = MatMul(A, Y_)",
    "Y = BatchNormalization(A, vector, vector, vector, positive)",
    # The input keeps its rows from being constant, which would leave nothing but rounding to normalise.
    "Y_ = Add(A, t0) Y = LayerNormalization(Y_, vector)",
    "Y = MaxPool<kernel_shape=[3, 1], pads=[1, 0, 1, 0]>(A)",
    "Y = Add(A, B)",
    "Y = Sub(A, B)",
    "Y = Add(vector, A)",
    "Y = Mul(A, vector)",
    "Y = Mul(channels, A)",
    "Y = Relu(A)",
    "Y = Gelu(A)",
    "Y = Softmax<axis=1>(A)",
    "Y = Transpose<perm=[0, 2, 3, 1]>(A)",
    "Y = Transpose<perm=[0, 1, 3, 2]>(A)",
    "Y_ = GlobalAveragePool(B) Y = Add(A, Y_)",
    "Y_ = Flatten<axis=3>(A) Y__ = Relu(Y_) Y = Reshape(Y__, shape)",
    "Y_ = Concat<axis=1>(A, B) Y = Slice(Y_, start, end, axis, step)",
]
WEIGHTS = {"shape": [2, 6, 6, 6], "start": [-1], "end": [-99], "axis": [1], "step": [-2]}


@settings(max_examples=settings.default.max_examples // 2)
@given(st.randoms(use_true_random=True))
def test_a_random_graph(chooser):
    setup_function()
    lines = []
    for number in range(1, 13):
        first, second = max(0, number - chooser.choice([1, 1, 1, 2])), chooser.randrange(number)
        names = {
            "Y": f"t{number}",
            "(A": f"(t{first}",
            " A)": f" t{first})",
            "(B": f"(t{second}",
            " B)": f" t{second})",
        }
        line = chooser.choice(STEPS)
        for placeholder, name in names.items():
            line = line.replace(placeholder, name)
        lines.append(line)
    weights = {"kernel": normal(6, 6, 3, 3, scale=0.15), "depthwise": normal(6, 1, 3, 3, scale=0.3)}
    weights |= {"matrix": normal(6, 6, scale=0.4), "vector": normal(6), "channels": normal(6, 1, 1)}
    outputs = ", ".join(f"float[2, 6, 6, 6] t{number}" for number in (12, chooser.randrange(1, 12)))
    signature = f"(float[2, 6, 6, 6] t0) => ({outputs})"
    proto = model(signature, " ".join(lines), 20, positive=1 + normal(6) ** 2, **weights, **WEIGHTS)
    agrees(proto, {"t0": normal(2, 6, 6, 6)}, 1e-3)
