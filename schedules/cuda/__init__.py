"""Schedule families for CUDA GPUs. Importing one registers it."""

from tilescout.schedules.cuda import (  # noqa: F401
    attention_mma,
    attention_simt,
    depthwise,
    hopper_families,
    product_mma,
    product_simt,
)
