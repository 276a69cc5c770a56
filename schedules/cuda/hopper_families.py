"""The families for sm_90a. Importing one registers it."""

from tilescout.schedules.cuda import attention_wgmma, conv_wgmma, matmul_wgmma

__all__ = ["attention_wgmma", "conv_wgmma", "matmul_wgmma"]
