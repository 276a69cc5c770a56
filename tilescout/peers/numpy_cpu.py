"""NumPy, which means its BLAS."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from scipy.special import erf
from threadpoolctl import threadpool_limits

from tilescout.measure.timing import Call
from tilescout.ops import Matmul, Workload
from tilescout.peers import Unsupported


@contextmanager
def prepare(work: Workload, inputs: dict[str, np.ndarray], threads: int) -> Iterator[Call]:
    if not isinstance(work, Matmul) or {work.dtype, work.out_dtype} != {"float32"}:
        raise Unsupported("its BLAS has only float32 matmul")
    a, b = inputs["a"], inputs["b"].swapaxes(-1, -2) if work.trans_b else inputs["b"]
    out = np.empty(work.output.shape, np.float32)
    spare = np.empty_like(out)

    def call() -> np.ndarray:
        np.matmul(a, b, out=out)
        for name in ("bias", "residual"):
            if name in inputs:
                np.add(out, inputs[name], out=out)
        if work.act == "relu":
            np.maximum(out, 0, out=out)
        elif work.act == "gelu":
            erf(np.multiply(out, math.sqrt(0.5), out=spare), out=spare)
            np.multiply(out, np.multiply(np.add(spare, 1, out=spare), 0.5, out=spare), out=out)
        return out

    with threadpool_limits(threads, "blas"):
        yield call
