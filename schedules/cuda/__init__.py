"""Schedule families for CUDA GPUs. Importing one registers it."""

from tilescout.schedules.cuda import (  # noqa: F401
    attention_mma,
    attention_simt,
    depthwise,
    gemm_mma,
    gemm_simt,
    hopper_families,
)
