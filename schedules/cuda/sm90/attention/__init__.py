"""FlashAttention-3 on wgmma."""
