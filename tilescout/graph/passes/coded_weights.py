"""Keep dequantised weights as codes where a matmul reads them. Each rule gives an equal tensor, or None."""

import numpy as np

from tilescout.backends import Target, backend_of
from tilescout.graph import algebra, codes
from tilescout.graph.kernels import revised
from tilescout.graph.passes.partition import has_family
from tilescout.graph.tensor import Tensor, constant
from tilescout.ir.dtypes import BYTES, FLOATS
from tilescout.ops import Matmul
from tilescout.ops.weight_formats import WEIGHT_FORMATS

# The codes, the scales and the zero points with a row for each column of the matmul, and the group.
_Weights = tuple[np.ndarray, np.ndarray, np.ndarray, int]


def coded_kernel(tensor: Tensor) -> Tensor | None:
    """A matmul of floats by weights that are dequantised by block, or that have at most sixteen codes."""
    work = tensor.attributes.get("work")
    if not isinstance(work, Matmul) or work.dtype not in FLOATS or work.batch is not None or len(tensor.inputs) != 2:
        return None
    if (found := _weights(tensor.inputs[1])) is None:
        return None
    values, scales, zeros, group = found
    lowest, highest = int(min(values.min(), zeros.min())), int(max(values.max(), zeros.max()))
    form = next(each for each in WEIGHT_FORMATS.values() if highest - lowest < 2**each.bits)
    if form.per_byte == 1 and not group:
        return None
    # Moved so that the zero point is the format's own, if the codes then fit.
    offset = np.clip(form.zero_point - int(zeros.flat[0]), form.lowest - lowest, form.highest - highest)
    b, zeros = form.packed(values.astype(np.int16) + offset), (zeros.astype(np.int16) + offset).astype(form.storage)
    a = algebra.reshape(tensor.inputs[0], (*tensor.shape[:-1], work.k))
    return codes.coded_matmul(a, form, *map(constant, (b, scales, zeros)), group=group, out_dtype=work.out_dtype)


def _weights(tensor: Tensor) -> _Weights | None:
    transposed = tensor.op == "view" and tensor.rank == 2 and algebra.swap_last(tensor) is tensor.inputs[0]
    source = tensor.inputs[0] if transposed else tensor
    if source.op not in ("dequantise", codes.BY_BLOCK) or source.rank != 2 or source.inputs[0].dtype not in BYTES:
        return None
    if not all(each.known for each in source.inputs):
        return None
    values, scales, zeros = (
        np.atleast_2d(each.data) if transposed else np.atleast_2d(each.data).T for each in source.inputs
    )
    if source.op == codes.BY_BLOCK:
        along_k = source["axis"] == transposed
        return (values, scales, np.broadcast_to(zeros, scales.shape), source["block"]) if along_k else None
    if scales.shape[1] > 1 or zeros.shape[1] > 1:
        return None
    return values, np.broadcast_to(scales, (len(values), 1)), np.broadcast_to(zeros, (len(values), 1)), 0


def spread_blocks(tensor: Tensor) -> Tensor | None:
    """The blocks that no matmul took."""
    if tensor.op != codes.BY_BLOCK:
        return None
    x, scale, zero = tensor.inputs
    return algebra.fold(codes.by_block("dequantise", x, scale, zero, tensor["axis"], tensor["block"]))


def float_activations(target: Target | None, tensor: Tensor) -> Tensor | None:
    """A model only allows int8 activations, so a target that has no kernel for them keeps the floats."""
    work = tensor.attributes.get("work")
    if not (target and isinstance(work, Matmul) and work.activations == "int8") or backend_of(target).host:
        return None
    return None if has_family(work, target) else revised(tensor, {"activations": "float"})
