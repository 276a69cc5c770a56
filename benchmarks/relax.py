"""A stock Relax build with ApplySchedules, against `tilescout.compile` on the same ONNX model.

Usage: python benchmarks/relax.py [--target cuda] [--threads 2] [--logs DIR] [--rounds 15]
Relax imports each model with its own front end. Both sides keep their arrays on the device, and wait for each call.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import tvm
from onnx import helper, numpy_helper
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

import tilescout as ts
from tilescout.backends.cuda.lock import exclusive
from tilescout.relax import ApplySchedules


class Graph:
    def __init__(self, dtype):
        self.dtype, self.nodes, self.weights, self.random = dtype, [], [], np.random.default_rng(0)

    def __call__(self, op, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, names, [f"value{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape):
        return (self.random.standard_normal(shape) / np.sqrt(shape[0])).astype(self.dtype)

    def linear(self, x, inputs, outputs):
        return self("Add", self("MatMul", x, self.weight(inputs, outputs)), self.weight(outputs))

    def model(self, shape, result):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        x, y = (helper.make_tensor_value_info(name, kind, shape) for name in ("x", result))
        graph = helper.make_graph(self.nodes, "model", [x], [y], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


def mlp(graph, x, width):
    return graph.linear(graph("Gelu", graph.linear(x, width, 4 * width)), 4 * width, width)


def transformer_block(graph, x, width):
    def norm(value):
        return graph("LayerNormalization", value, 1 + graph.weight(width), graph.weight(width))

    def heads(order):
        split = graph("Reshape", graph.linear(x, width, width), np.array([0, 0, width // 64, 64]))
        return graph("Transpose", split, perm=order)

    scores = graph("Mul", graph("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), np.array(0.125, graph.dtype))
    mixed = graph("Transpose", graph("MatMul", graph("Softmax", scores), heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    x = norm(graph("Add", graph.linear(graph("Reshape", mixed, np.array([0, 0, width])), width, width), x))
    return norm(graph("Add", mlp(graph, x, width), x))


def in_relax(model, target, logs):
    module = relax.transform.LegalizeOps()(from_onnx(model))
    schedules = ApplySchedules(target, logs)
    executable = tvm.compile(schedules(module), target.tvm_target())
    print(f"  {len(schedules.kernels)} kernels, left: {', '.join(schedules.left)}")
    return relax.VirtualMachine(executable, tvm.device(target.kind))["main"]


def seconds(call, device, repeats=20):
    time.sleep(0.02)  # the other side's threads go to sleep
    call()
    device.sync()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
        device.sync()
    return (time.perf_counter() - start) / repeats


def measure(build, target, options, folder):
    on_gpu = target.kind == "cuda"
    graph, shape = Graph("float16" if on_gpu else "float32"), (8, 512, 1024) if on_gpu else (1, 128, 384)
    onnx.save(model := graph.model(shape, build(graph, "x", shape[-1])), path := Path(folder, "model.onnx"))
    print(f"{build.__name__} {shape} {graph.dtype}")
    compiled = ts.compile(path, target, logs=options.logs)
    stock = in_relax(model, target, options.logs)
    array, device = graph.random.standard_normal(shape).astype(graph.dtype), tvm.device(target.kind)
    x = tvm.runtime.tensor(array, device)
    [expected] = compiled(x=array).values()
    np.testing.assert_allclose(stock(x).numpy(), expected, atol=0.05 if on_gpu else 1e-3)
    # A model's call would copy its arrays to the GPU and back. Its input is there already, from the call above.
    ours = compiled._run if on_gpu else lambda: compiled(x=array)
    calls = {"compile": ours, "Relax": lambda: stock(x)}
    with exclusive() if on_gpu else contextlib.nullcontext():
        rounds = [{name: seconds(call, device) for name, call in calls.items()} for _ in range(options.rounds)]
    for name in calls:
        ratio = statistics.median(each[name] / each["compile"] for each in rounds)
        print(f"  {name:14}{statistics.median(each[name] for each in rounds) * 1e6:10.1f} us  {ratio:.2f}x the time")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--logs")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for build in (mlp, transformer_block):
            measure(build, ts.target(options.target, options.threads), options, folder)


if __name__ == "__main__":
    main()
