"""NVIDIA's libraries and FlashAttention-2, through PyTorch. Each function is one peer's `prepare`."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilescout.backends.cuda.clock import cold_clock
from tilescout.backends.cuda.lock import exclusive
from tilescout.ir.dtypes import FLOAT8S
from tilescout.ir.elementwise import ACTIVATIONS
from tilescout.ir.spellings import offered_by
from tilescout.measure.timing import Call
from tilescout.ops import Attention, Conv2d, Matmul, Workload
from tilescout.ops.float8 import SCALES
from tilescout.ops.normalisations import Normalisation
from tilescout.peers import Unsupported
from tilescout.peers.torch_calls import as_torch, torch_call, with_epilogue

Inputs = dict[str, np.ndarray]
Prepared = AbstractContextManager[Call]


def cublas(work: Workload, inputs: Inputs, threads: int) -> Prepared:
    _require(isinstance(work, Matmul), f"it has no {work.op}")
    if work.dtype in FLOAT8S:
        return on_gpu(work, inputs, _float8_gemm)
    return on_gpu(work, inputs, _int8_gemm if work.dtype == "int8" else torch_call)


def cublas_fused(work: Workload, inputs: Inputs, threads: int) -> Prepared:
    """cuBLASLt's own epilogue. Its GELU is the tanh form."""
    offered = isinstance(work, Matmul) and work.batch is None and work.act in offered_by("cublas")
    _require(offered and _fusable(work), "there is no epilogue that it fuses")

    def fused(work: Any, tensors: dict[str, Any]) -> Call:
        a, b = tensors["a"], tensors["b"].mT if work.trans_b else tensors["b"]
        function, options = ACTIVATIONS[work.act].libraries["cublas"]
        return functools.partial(getattr(torch, function), tensors["bias"], a, b, **options)

    return on_gpu(work, inputs, fused)


def tinygemm(work: Workload, inputs: Inputs, threads: int) -> Prepared:
    """PyTorch's kernel for 4-bit weights. It is given whichever of its three layouts is fastest."""
    _require(isinstance(work, Matmul) and work.weights == "int4" and work.dtype == "bfloat16", "it is for int4 weights")
    _require(work.epilogue.is_identity, "it has no epilogue")  # type: ignore[attr-defined]

    def fastest(work: Any, tensors: dict[str, Any]) -> Call:
        coded, scales = work.coded, tensors["scales"]
        # It has the first code in the high nibble, and computes (code - 8) * scale + offset.
        codes, offsets = tensors["b"] << 4 | tensors["b"] >> 4, (8.0 - tensors.get("zeros", 8)) * scales.float()
        pairs = torch.stack([scales.T, offsets.T.to(scales.dtype)], dim=-1).contiguous()
        _require(coded.group in (32, 64, 128, 256) and work.k % max(128, coded.group) == 0, "it has no such groups")
        layouts = [torch._convert_weight_to_int4pack(codes, k_tiles) for k_tiles in (2, 4, 8)]
        calls = [functools.partial(torch._weight_int4pack_mm, tensors["a"], x, coded.group, pairs) for x in layouts]
        return min(calls, key=lambda call: (call(), cold_clock(call, 0.005))[1])

    return on_gpu(work, inputs, fastest)


def cudnn(work: Workload, inputs: Inputs, threads: int) -> Prepared:
    _require(not isinstance(work, Matmul | Normalisation), f"it has no {work.op}")
    return on_gpu(work, inputs, torch_call, SDPBackend.CUDNN_ATTENTION)


def cudnn_fused(work: Workload, inputs: Inputs, threads: int) -> Prepared:
    """Convolution, bias and ReLU in one call to cuDNN."""
    plain = isinstance(work, Conv2d) and work.act == "relu" and work.pad[:2] == work.pad[2:]
    _require(plain and _fusable(work), "there is no epilogue that it fuses")

    def fused(work: Any, tensors: dict[str, Any]) -> Call:
        x, weight = tensors["x"], tensors["weight"]
        if work.layout == "nhwc":
            x, weight = x.permute(0, 3, 1, 2), weight.contiguous(memory_format=torch.channels_last)
        options = (tensors["bias"], work.stride, work.pad[:2], work.dilation, work.groups)
        return lambda: torch.cudnn_convolution_relu(x, weight, *options).permute(work.in_layout(0, 1, 2, 3))

    return on_gpu(work, inputs, fused)


def aten(work: Workload, inputs: Inputs, threads: int) -> Prepared:
    """PyTorch's own kernels."""
    _require(isinstance(work, Normalisation), "it is for norms and softmax")
    return on_gpu(work, inputs, torch_call)


def flash_attention(work: Workload, inputs: Inputs, threads: int) -> Prepared:
    _require(isinstance(work, Attention), f"it has no {work.op}")
    return on_gpu(work, inputs, torch_call, SDPBackend.FLASH_ATTENTION)


def efficient_attention(work: Workload, inputs: Inputs, threads: int) -> Prepared:
    """What PyTorch falls back on where FlashAttention has no kernel."""
    wanted = isinstance(work, Attention) and (work.mask or work.window or work.dtype == "float32")
    _require(wanted, "it is for attention with a mask or in float32")
    return on_gpu(work, inputs, torch_call, SDPBackend.EFFICIENT_ATTENTION)


@contextmanager
def on_gpu(work: Workload, inputs: Inputs, make: Callable[..., Call], attention: Any = None) -> Iterator[Call]:
    """cuDNN times its own algorithms on the first call, and float32 is not lowered to TF32."""
    _require(torch.cuda.is_available(), "this PyTorch was built without CUDA")
    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        plain = make(work, {name: as_torch(array).cuda() for name, array in inputs.items()})

        def call() -> Any:
            # The choice is global, and other peers are alive at the same time.
            with sdpa_kernel(attention) if isinstance(work, Attention) else nullcontext():
                return plain()

        try:
            # PyTorch warns about each kind of attention that it passes over.
            with exclusive(), warnings.catch_warnings(action="ignore"):
                call()
                torch.cuda.synchronize()
        except RuntimeError as error:
            raise Unsupported(" ".join(str(error).split())[:200]) from None
        yield call


def _int8_gemm(work: Matmul, tensors: dict[str, Any]) -> Call:
    _require(len(tensors) == 2 and work.act == "none" and not work.zero_point, "its int8 GEMM has no epilogue")
    return functools.partial(torch._int_mm, tensors["a"], tensors["b"].mT if work.trans_b else tensors["b"])


def _float8_gemm(work: Matmul, tensors: dict[str, Any]) -> Call:
    """cuBLASLt. The scales are put in the layout that it wants beforehand."""
    _require(work.trans_b and work.batch is None, "its float8 GEMM needs trans_b=1 and no batch")
    scales = [tensors.get(name, torch.ones(1, device="cuda")) for name in SCALES]
    if work.scaling == "row":
        scales = [scales[0][:, None], scales[1][None]]
    elif work.has_block_scales:
        scales = [scales[0].mT.contiguous().mT, scales[1].mT]
    options = {"bias": tensors.get("bias"), "out_dtype": getattr(torch, work.out_dtype)}
    multiply = functools.partial(torch._scaled_mm, tensors["a"], tensors["b"].mT, *scales, **options)
    return with_epilogue(work, functools.partial(multiply, use_fast_accum=work.fast_accum), tensors)


def _fusable(work: Any) -> bool:
    return work.bias and not work.residual and not work.quantised and work.dtype == work.out_dtype


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)
