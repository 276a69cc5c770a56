"""NumPy, which for a matmul means its BLAS."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from scipy.special import erf
from threadpoolctl import threadpool_limits

from tilescout.ir.elementwise import ACTIVATIONS
from tilescout.ir.spellings import offered_by, spelt_with
from tilescout.measure.timing import Call
from tilescout.ops import Matmul, Workload
from tilescout.ops.rows import RowWorkload
from tilescout.peers import Unsupported
from tilescout.peers.activations import interpret


@contextmanager
def prepare(work: Workload, inputs: dict[str, np.ndarray], threads: int) -> Iterator[Call]:
    if isinstance(work, RowWorkload) and {work.dtype, work.out_dtype} == {"float32"}:
        # One call to NumPy for each step, as its users write it.
        yield lambda: work.statement.evaluate(inputs, exact=False)[0]
        return
    if not isinstance(work, Matmul) or {work.dtype, work.out_dtype} != {"float32"}:
        raise Unsupported("its BLAS has only float32 matmul, and its other arithmetic is fast only in float32")
    a, b = inputs["a"], inputs["b"].swapaxes(-1, -2) if work.trans_b else inputs["b"]
    out = np.empty(work.output.shape, np.float32)
    activate = _activation(work.act)

    def call() -> np.ndarray:
        np.matmul(a, b, out=out)
        for name in ("bias", "residual"):
            if name in inputs:
                np.add(out, inputs[name], out=out)
        return activate(out)

    with threadpool_limits(threads, "blas"):
        yield call


def _activation(name: str) -> Callable[[np.ndarray], np.ndarray]:
    if name == "none":
        return lambda x: x
    if name in offered_by("numpy"):
        function, options = ACTIVATIONS[name].libraries["numpy"]
        return lambda x: getattr(np, function)(x, **options, out=x)
    expression = spelt_with(name, ())
    return lambda x: interpret(expression, x, _call)


def _call(op: str, *operands: np.ndarray) -> np.ndarray:
    # An exponential may overflow on the way to a finite result.
    with np.errstate(over="ignore"):
        return (erf if op == "erf" else getattr(np, op))(*operands)
