"""A matmul as Triton's users write it, with the epilogue fused, and the fastest of a few usual tilings."""

import functools
import linecache
from contextlib import suppress
from typing import Any

import torch
import triton
import triton.language as tl

from tilescout.backends.cuda.clock import cold_clock
from tilescout.ir.elementwise import ACTIVATIONS
from tilescout.ir.spellings import offered_by, spelt_with
from tilescout.measure.timing import Call
from tilescout.ops import Matmul, Workload
from tilescout.peers import Unsupported
from tilescout.peers.activations import interpret
from tilescout.peers.torch_cuda import Inputs, Prepared, on_gpu

# Rows, columns, depth, warps and stages.
_HALVES = ((128, 256, 64, 8, 3), (128, 256, 64, 8, 4), (128, 128, 64, 4, 4), (64, 128, 64, 4, 4))
_FLOATS = ((128, 128, 16, 8, 3), (128, 64, 32, 4, 3), (64, 128, 32, 4, 3))
_FEW_ROWS = ((16, 32, 256, 2, 5), (16, 32, 128, 2, 6), (16, 64, 256, 4, 4))
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}


def prepare(work: Workload, inputs: Inputs, threads: int) -> Prepared:
    if not isinstance(work, Matmul) or work.batch is not None or work.quantised or work.residual or not work.flops:
        raise Unsupported("its kernel here is for one matmul of floats")
    return on_gpu(work, inputs, _fastest)


def _fastest(work: Matmul, tensors: dict[str, Any]) -> Call:
    out = torch.empty(work.output.shape, dtype=getattr(torch, work.out_dtype), device="cuda")
    arrays = (tensors["a"], tensors["b"], tensors.get("bias", out), out)
    timed = []
    for *tile, warps, stages in _FEW_ROWS if work.m <= 32 else _FLOATS if work.dtype == "float32" else _HALVES:
        grid = (triton.cdiv(work.m, tile[0]) * triton.cdiv(work.n, tile[1]),)
        arguments = (*arrays, work.m, work.n, work.k, work.trans_b, work.bias, _activation(work.act), *tile)
        launch = functools.partial(_multiply[grid], *arguments, num_warps=warps, num_stages=stages)
        with suppress(triton.OutOfResources):
            launch()
            timed.append((cold_clock(launch, 0.005), launch))
    if not timed:
        raise Unsupported("none of its tilings fits this GPU")
    best = min(timed, key=lambda pair: pair[0])[1]
    return lambda: (best(), out)[1]


@functools.cache
def _activation(name: str) -> Any:
    """Triton compiles a function from its source, which it looks up in `linecache`."""

    def call(op: str, *operands: Any) -> str:
        if op in _OPERATORS:
            return f"({operands[0]} {_OPERATORS[op]} {operands[1]})"
        function = ACTIVATIONS[op].libraries["triton"][0] if op in ACTIVATIONS else op
        return f"tl.{function}({', '.join(map(str, operands))})"

    body = "x" if name == "none" else interpret(spelt_with(name, offered_by("triton")), "x", call)
    path, source = f"<activation {name}>", f"def activate_{name}(x):\n    return {body}\n"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    scope = {"tl": tl, "__name__": __name__}
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope[f"activate_{name}"])


@triton.jit
def _multiply(  # type: ignore[no-untyped-def]
    a,
    b,
    bias,
    out,
    m: tl.constexpr,
    n: tl.constexpr,
    k: tl.constexpr,
    trans_b: tl.constexpr,
    biased: tl.constexpr,
    activate: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
):
    across = tl.cdiv(n, width)
    down, over = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, tl.cdiv(m, height), across, 8)
    rows = (down * height + tl.arange(0, height))[:, None]
    columns = (over * width + tl.arange(0, width))[None, :]
    accumulator = tl.zeros((height, width), tl.float32)
    for start in range(0, k, depth):
        terms = start + tl.arange(0, depth)
        left = tl.load(a + rows * k + terms[None, :], (rows < m) & (terms[None, :] < k), 0.0)
        offsets = columns * k + terms[:, None] if trans_b else terms[:, None] * n + columns
        right = tl.load(b + offsets, (columns < n) & (terms[:, None] < k), 0.0)
        accumulator = tl.dot(left, right, accumulator, input_precision="ieee")
    if biased:
        accumulator += tl.load(bias + columns, columns < n, 0.0)
    accumulator = activate(accumulator)
    tl.store(out + rows * n + columns, accumulator.to(out.dtype.element_ty), (rows < m) & (columns < n))
