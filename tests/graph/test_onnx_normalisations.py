"""Norms and softmaxes become workloads, however a model spells them."""

import numpy as np
import onnx
import pytest
from onnx_models import agrees, model, normal, operators, setup_function, workloads  # noqa: F401

import tilescout as ts
from tilescout.graph.tasks import model_tasks

SQUARES = "p = Pow(f, two) v = ReduceMean(p, last) e = Add(v, tiny) r = Sqrt(e)"
CENTRED = "m = ReduceMean(x, last) c = Sub(x, m) p = Mul(c, c) v = ReduceMean(p, last) e = Add(v, eps) r = Sqrt(e)"
# `to=0` stands for a cast to the model's own type.
SPELLINGS = {
    "operator": ("rms_norm", "y = RMSNormalization<epsilon=0.001>(x, w)"),
    "simplified": ("rms_norm", "y = SimplifiedLayerNormalization<epsilon=0.001>(x, w)"),
    "llama": (
        "rms_norm",
        f"f = Cast<to=1>(x) {SQUARES} i = Reciprocal(r) n = Mul(f, i) h = Cast<to=0>(n) y = Mul(w, h)",
    ),
    "t5": ("rms_norm", f"f = Cast<to=1>(x) {SQUARES} g = Cast<to=1>(x) n = Div(g, r) h = Cast<to=0>(n) y = Mul(h, w)"),
    "layer": ("layer_norm", "y = LayerNormalization<epsilon=0.001>(x, w, b)"),
    "spelt layer": ("layer_norm", f"{CENTRED} n = Div(c, r) s = Mul(n, w) y = Add(s, b)"),
    "softmax": ("softmax", "f = Cast<to=1>(x) s = Softmax(f) y = Cast<to=0>(s)"),
    "spelt softmax": (
        "softmax",
        "m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, last) y = Div(e, s)",
    ),
}


def spelt(body, dtype="float32"):
    name, number = {"float32": ("float", 1), "float16": ("float16", 10)}[dtype]
    weights = {"w": normal(40).astype(dtype), "b": normal(40).astype(dtype), "eps": np.array(0.001, dtype)}
    weights |= {"two": 2.0, "tiny": 0.001, "last": [-1], "middle": [1]}
    signature, body = f"({name}[2, 3, 40] x) => ({name}[2, 3, 40] y)", body.replace("to=0", f"to={number}")
    return model(signature, body, 23, **weights), {"x": (normal(2, 3, 40) + 0.5).astype(dtype)}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_one_workload(spelling, dtype):
    op, body = SPELLINGS[spelling]
    compiled = agrees(*spelt(body, dtype), 2e-5 if dtype == "float32" else 4e-3)
    (work,) = workloads(compiled, light=True)
    assert operators(compiled) == [op]
    assert (work.rows, work.columns, work.dtype, work.out_dtype) == (6, 40, dtype, dtype)
    assert getattr(work, "epsilon", 0.001) == pytest.approx(0.001, rel=1e-3)


@pytest.mark.parametrize(
    "body",
    [
        "p = Mul(x, x) v = ReduceMean(p, middle) r = Sqrt(v) y = Div(x, r)",
        "p = Mul(x, x) v = ReduceSum(p, last) r = Sqrt(v) y = Div(x, r)",
        f"{CENTRED} y = Div(x, r)",
        "e = Exp(x) a = Abs(x) s = ReduceSum(a, last) y = Div(e, s)",
    ],
)
def test_a_near_miss_is_left_alone(body):
    assert not workloads(agrees(*spelt(body)), light=True)


def test_a_model_uses_its_tuned_norm(tmp_path):
    proto, inputs = spelt(f"{SPELLINGS['llama'][1].replace('y =', 'z =')} y = Tanh(z)")
    onnx.save(proto, path := tmp_path / "norm.onnx")
    (work,) = model_tasks(path, "cpu", None).workloads
    assert work == ts.rms_norm(rows=6, columns=40, epsilon=0.001)
    # A log that has only a model's products still satisfies `require`.
    assert [each["origin"] for each in agrees(proto, inputs, require="tuned").layers] == ["default", "fixed"]
    best = ts.tune(work, trials=2).best
    norm, _ = agrees(proto, inputs).layers
    assert (norm["origin"], norm["schedule"]) == ("tuned", str(best.candidate))
