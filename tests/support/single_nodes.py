"""Models of independent nodes, and the ways to run them."""

from dataclasses import dataclass, field

import emulated_layers
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tilescout as ts

# Compiled for the CPU, folded as constants, as CUDA kernels on the emulator, and on a GPU.
PLACES = ["cpu", "folded", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)]
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


@dataclass
class Case:
    """An input that is a list is a constant, and None is left out."""

    op: str
    inputs: list
    expected: object = None
    attributes: dict = field(default_factory=dict)
    absolute: float = 0.0


def model_of(cases, opset, folded=False):
    """Output y3 is that of case 3."""
    nodes, constants, inputs = [], {}, {}
    for number, case in enumerate(cases):
        names = ["" if x is None else f"x{id(x)}" for x in case.inputs]
        for name, x in zip(names, case.inputs, strict=True):
            if name:
                (constants if folded or isinstance(x, list) else inputs)[name] = np.asarray(x)
        domain, _, op = case.op.rpartition(".")
        nodes.append(helper.make_node(op, names, [f"y{number}"], domain=domain, **case.attributes))
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes]
    weights = [numpy_helper.from_array(x, name) for name, x in constants.items()]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "nodes", declared, outputs, weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), inputs


def run(cases, place="cpu", opset=22):
    proto, inputs = model_of(cases, opset, place == "folded")
    if place == "emulated":
        return list(emulated_layers.run(proto, inputs).values())
    try:
        target = ts.target("cuda" if place == "cuda" else "cpu")
    except ts.TargetError as error:
        pytest.skip(str(error))
    return list(ts.compile(proto, target)(**inputs).values())


def assert_cases(cases, place="cpu", opset=22):
    """Integers must be exact. Floats must be near in relative terms, down to their type's least normal number."""
    wrong = []
    for case, actual in zip(cases, run(cases, place, opset), strict=True):
        expected = np.asarray(case.expected)
        try:
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            if tolerance := TOLERANCES.get(expected.dtype.name):
                least = case.absolute + {"float16": 1e-7, "float64": 1e-300}.get(expected.dtype.name, 1e-37)
                np.testing.assert_allclose(actual.astype(float), expected.astype(float), tolerance, least)
            else:
                np.testing.assert_array_equal(actual, expected)
        except AssertionError as error:
            wrong.append(f"{case.op} {case.attributes} of {case.inputs[0].dtype}: {error}")
    assert not wrong, "\n".join(wrong)


def type_of(name):
    return helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16) if name == "bfloat16" else np.dtype(name)
