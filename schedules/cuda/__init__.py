"""Schedule families for CUDA GPUs. Importing one registers it."""

import tilescout.schedules.cuda.decoded
import tilescout.schedules.cuda.simt.attention
import tilescout.schedules.cuda.simt.deformable
import tilescout.schedules.cuda.simt.depthwise
import tilescout.schedules.cuda.simt.gemm
import tilescout.schedules.cuda.simt.gemv
import tilescout.schedules.cuda.simt.recurrence
import tilescout.schedules.cuda.simt.rows
import tilescout.schedules.cuda.simt.scatter
import tilescout.schedules.cuda.simt.selection
import tilescout.schedules.cuda.simt.small_families
import tilescout.schedules.cuda.simt.traced
import tilescout.schedules.cuda.sm80.attention
import tilescout.schedules.cuda.sm80.coded.family
import tilescout.schedules.cuda.sm80.gemm
import tilescout.schedules.cuda.sm80.grouped
import tilescout.schedules.cuda.sm80.traced
import tilescout.schedules.cuda.sm90.attention.family
import tilescout.schedules.cuda.sm90.gemm.conv
import tilescout.schedules.cuda.sm90.gemm.matmul  # noqa: F401
