"""Schedule families for CPUs. Importing one registers it."""

from tilescout.schedules.cpu import (  # noqa: F401
    attention_decode,
    attention_fused,
    attention_plain,
    conv_depthwise,
    conv_direct,
    conv_im2col,
    conv_planes,
    conv_pointwise,
    conv_transposed,
    conv_winograd,
    matmul_dot,
    matmul_packed,
    matmul_stream,
)
