"""Converters for RNN, GRU and LSTM: one matmul for the inputs of every step, and then the recurrence."""

import math

from tilescout.graph import algebra
from tilescout.graph.algebra import apply, cast, narrow, padded, part, reshape, transpose
from tilescout.graph.extents import require_equal_ranges
from tilescout.graph.kernels import kernel, matmul
from tilescout.graph.onnx.node import Node, converts
from tilescout.graph.tensor import Shape, Tensor, filled
from tilescout.ir.dtypes import FLOATS
from tilescout.ops.layers import PANEL
from tilescout.ops.recurrence import Recurrence

_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_USUAL_ACTIVATIONS = {"RNN": ("tanh",), "GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh")}
_ACTIVATIONS = ("sigmoid", "tanh", "relu", "softplus")


@converts("RNN", "GRU", "LSTM")
def _recurrent(node: Node) -> list[Tensor]:
    dtype, batch_first = node[0].dtype, node.get("layout", 0)
    if dtype not in FLOATS or node[0].empty:
        raise ValueError(f"an input of {dtype}{list(node[0].shape)} is unsupported")
    x = transpose(node[0], (1, 0, 2)) if batch_first else node[0]
    work = _workload(node, x)
    directions, gates, hidden, width = work.directions, work.gates, work.hidden, work.width
    node.assume(work.steps - 1, "at least one step")

    def operand(number: int, *shape: Shape) -> Tensor:
        """In float32, and with a size split for each tuple. One that is left out is zeros."""
        given, whole = node[number], tuple(map(math.prod, shape))
        if given is not None and given.shape != whole:
            require_equal_ranges(given.shape, whole)
            raise ValueError(f"its input {number} has the shape {given.shape}, and should have {whole}")
        return reshape(filled(whole, 0, "float32") if given is None else cast(given, "float32"), sum(shape, ()))

    def state(number: int) -> Tensor:
        sizes = [(directions,), (work.sequences,)][:: -1 if batch_first else 1]
        return padded(transpose(operand(number, *sizes, (hidden,)), (1, 0, 2) if batch_first else (0, 1, 2)), 2, width)

    weights, recurrent = (
        padded(operand(number, (directions,), (gates, hidden), (size,)), 2, width)
        for number, size in ((1, x.shape[2]), (2, hidden))
    )
    biases = padded(operand(3, (directions,), (2, gates, hidden)), 3, width)
    bias, recurrent_bias = (narrow(biases, 1, range(side, side + 1)) for side in (0, 1))
    operands = {"initial": algebra.concat([state(5 + number) for number in range(work.states)], 0)}
    if work.cell == "gru" and work.vectors:
        operands["vectors"] = narrow(recurrent_bias, 2, range(2, 3))
        recurrent_bias = padded(narrow(recurrent_bias, 2, range(2)), 2, 3)
    elif work.vectors:
        operands["vectors"] = padded(operand(7, (directions,), (3, hidden)), 2, width)
    if work.ragged:
        node.guard(node[4], work.steps + 1)
        operands["lengths"] = node[4]
    columns = directions * gates * width
    products = matmul(cast(x, "float32"), transpose(reshape(weights, (columns, x.shape[2])), (1, 0)))
    operands["projected"] = apply("add", products, reshape(apply("add", bias, recurrent_bias), (columns,)))
    panels = reshape(recurrent, (directions, gates, width // PANEL, PANEL, hidden))
    shape = (work.steps + work.states, directions, work.sequences, width)
    out = narrow(kernel(work, shape, weights=transpose(panels, (0, 2, 1, 4, 3)), **operands), 3, range(hidden))
    every, lasts = part(out, 0, 0, work.steps), (part(out, 0, work.steps + number, 1) for number in range(work.states))
    order = (2, 0, 1, 3) if batch_first else range(4)
    results = [
        transpose(every, order),
        *(reshape(transpose(each, order), _last_shape(work, batch_first)) for each in lasts),
    ]
    return [cast(each, dtype) for each in results]


def _last_shape(work: Recurrence, batch_first: bool) -> Shape:
    return (*(work.directions, work.sequences)[:: -1 if batch_first else 1], work.hidden)


def _workload(node: Node, x: Tensor) -> Recurrence:
    if (backward := _BACKWARD.get(node.get("direction", "forward"))) is None:
        raise ValueError(f"the direction {node.get('direction')} is unknown")
    usual = _USUAL_ACTIVATIONS[node.op]
    named = tuple(each.decode().lower() for each in node.get("activations", ())) or usual * len(backward)
    activations, count = named[: len(usual)], len(usual) * len(backward)
    if named[:count] != activations * len(backward) or len(named) < count or not {*activations} <= {*_ACTIVATIONS}:
        raise ValueError("its activations must be Sigmoid, Tanh, Relu or Softplus, and the same in both directions")
    return Recurrence(
        cell=node.op.lower(),
        steps=x.shape[0],
        sequences=x.shape[1],
        hidden=node[2].shape[-1],
        backward=backward,
        activations=activations,
        clip=node.get("clip"),
        ragged=node[4] is not None,
        vectors=3 if node[7] is not None else int(bool(node.get("linear_before_reset"))),
        coupled=bool(node.get("input_forget")),
        dtype="float32",
    )
