"""Operators without a converter, in terms of those that have one."""

import functools
import math
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.nn import functional

from tilescout.torch_backend.convert import converter_of

# In PyTorch's fused layers, a mask of this type is [batch, keys]. The others broadcast to the scores.
_KEY_PADDING = 1


@functools.cache
def decompositions() -> dict[Any, Any]:
    aten = torch.ops.aten
    table = dict(core_aten_decompositions().items())
    table |= get_decompositions([aten.native_batch_norm, aten.cudnn_batch_norm, aten._fused_rms_norm])
    table[aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    return {op: rule for op, rule in table.items() if not converter_of(op)}


def _encoder_layer(x: torch.Tensor, width: int, heads: int, *rest: Any, **named: Any) -> Any:
    """What `TransformerEncoderLayer` calls in inference. A layer's weight and bias follow each other."""
    packed, out, (use_gelu, norm_first, epsilon) = rest[:2], rest[2:4], rest[4:7]
    first_norm, second_norm, up, down = (rest[start : start + 2] for start in range(7, 15, 2))
    masking = dict(zip(("mask", "mask_type"), rest[15:], strict=False)) | named
    if (mask := masking.get("mask")) is not None:
        mask = mask[:, None, None] if masking.get("mask_type") == _KEY_PADDING else mask
        # Any value but zero hides a key.
        mask = torch.where(mask != 0, -math.inf, 0).to(x.dtype)

    def attend(y: torch.Tensor) -> torch.Tensor:
        projections = zip(*(each.chunk(3) for each in packed), strict=True)
        q, k, v = (functional.linear(y, *each).unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections)
        scores = q @ k.mT * (width // heads) ** -0.5
        mixed = (scores if mask is None else scores + mask).softmax(-1) @ v
        return functional.linear(mixed.transpose(1, 2).flatten(2), *out)

    def feed_forward(y: torch.Tensor) -> torch.Tensor:
        return functional.linear((functional.gelu if use_gelu else functional.relu)(functional.linear(y, *up)), *down)

    for block, vectors in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), *vectors, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), *vectors, epsilon)
    return x
