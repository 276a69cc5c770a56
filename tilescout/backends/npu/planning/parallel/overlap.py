"""A matmul in pieces of its rows, so that one piece's collective runs while the next is multiplied."""

import itertools
from collections.abc import Callable

from tilescout.backends.npu.planning.formats import FloatFormat
from tilescout.backends.npu.planning.network import Layer, Network
from tilescout.backends.npu.planning.parallel.pipeline import latency
from tilescout.backends.npu.planning.parallel.propagation import Collective
from tilescout.ops import Matmul, Workload

_PIECES = (1, 2, 4, 8)
Price = Callable[[Workload], float]


def hidden_seconds(
    network: Network, floats: FloatFormat, collective: Collective, rough: Price, price: Price
) -> dict[Layer, float]:
    """What each collective that follows its matmul saves. The `rough` price picks the number of pieces.

    The whole result has its place in DRAM anyway, so the pieces need no other buffer.
    """

    def seconds(work: Matmul, after: Layer, pieces: int, price: Price) -> float:
        size = max(map(floats.size, (*after.inputs, after.output))) / pieces
        return latency([price(work.replace(m=-(-work.m // pieces)))], [collective(after.op, size)], pieces)

    found = {}
    for layer, after in itertools.pairwise(network.layers):
        if isinstance(work := layer.work, Matmul) and after.link_seconds and after.inputs == (layer.output,):
            _, pieces = min((seconds(work, after, each, rough), each) for each in _PIECES)
            found[after] = max(0.0, seconds(work, after, 1, price) - seconds(work, after, pieces, price))
    return found
