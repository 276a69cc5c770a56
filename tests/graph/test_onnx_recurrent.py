"""RNN, GRU and LSTM, on a CPU and on the GPU's emulator."""

import emulated_layers
import numpy as np
import pytest
from onnx_models import agrees_everywhere, model, normal, operators, reference
from onnx_models import setup_function as setup_function

import tilescout as ts

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, steps, sequences, hidden, attributes, operands):
    """`operands` follow x, w and r."""
    directions, rows = 1 + ("bidirectional" in attributes), GATES[op] * hidden
    weights = {"w": normal(directions, rows, 5), "r": normal(directions, rows, hidden, scale=hidden**-0.5)}
    weights |= {"b": normal(directions, 2 * rows), "p": normal(directions, 3 * hidden)}
    state = f"float[{directions}, {sequences}, {hidden}]"
    declared = {"x": f"float[{steps}, {sequences}, 5]", "lengths": f"int32[{sequences}]", "h": state, "c": state}
    names, outputs = ["x", "w", "r", *operands.split(", ")], ["y", "last", "cell"][: 2 + (op == "LSTM")]
    given = ", ".join(f"{kind} {name}" for name, kind in declared.items() if name in names)
    body = f"{', '.join(outputs)} = {op}<hidden_size={hidden}, {attributes}>({', '.join(names)})"
    signature = f"({given}) => ({', '.join(f'float[] {name}' for name in outputs)})"
    return model(signature, body, **{name: each for name, each in weights.items() if name in names})


def inputs_for(proto, steps, sequences, hidden):
    state = (proto.graph.initializer[0].dims[0], sequences, hidden)
    values = {"x": normal(steps, sequences, 5), "h": normal(*state), "c": normal(*state)}
    values["lengths"] = np.resize(np.int32([steps, 0, 1, steps - 1]), sequences)
    return {each.name: values[each.name] for each in proto.graph.input}


@pytest.mark.parametrize(
    ("op", "sequences", "hidden", "attributes", "operands"),
    [
        ("LSTM", 7, 19, 'direction="bidirectional", clip=1.5', "b, lengths, h, c, p"),
        ("GRU", 4, 32, 'direction="reverse"', "b, lengths, h"),
        ("GRU", 1, 20, 'direction="bidirectional", linear_before_reset=1', "b"),
        ("RNN", 2, 3, 'activations=["Relu"]', "b"),
    ],
)
def test_a_recurrent_layer_is_a_matmul_and_a_loop(op, sequences, hidden, attributes, operands):
    proto = layer(op, 5, sequences, hidden, attributes, operands)
    compiled = agrees_everywhere(proto, inputs_for(proto, 5, sequences, hidden))
    assert [each for each in operators(compiled) if each in ("matmul", op.lower())] == ["matmul", op.lower()]


def test_one_file_takes_any_length_and_its_threads_share_each_step():
    proto = layer("LSTM", "steps", "batch", 130, "input_forget=1", "b, lengths")
    shapes = {"steps": "1..300", "batch": "1..3"}
    compiled = ts.compile(proto, shapes=shapes, threads=2)
    for steps, batch in ((300, 1), (2, 3)):
        inputs = inputs_for(proto, steps, batch, 130)
        results = [compiled(**inputs)]
        if steps == 2:
            results.append(
                emulated_layers.run(proto, inputs, shapes, {"steps": 2, "batch": 3}, ts.target("cuda:sm_90"))
            )
        for name, expected in reference(proto, inputs).items():
            for actual in results:
                np.testing.assert_allclose(actual[name], expected, 0, 2e-5, strict=True)
    with pytest.raises(ts.OperandError, match="301"):
        compiled(**inputs | {"lengths": np.int32([1, 301, 1])})


def test_an_unsupported_activation_is_named():
    with pytest.raises(ts.ModelError, match="must be Sigmoid, Tanh"):
        ts.compile(layer("RNN", 2, 1, 3, 'activations=["Elu"]', "b"))
