"""Direct convolution as an implicit GEMM: the micro-kernel reads windows straight from a channels-last image."""

from collections.abc import Sequence

from tilescout.backends.cpu.target import Cpu
from tilescout.family import Knobs, register
from tilescout.ops.conv2d import Conv2d
from tilescout.schedules.cpu.conv.as_gemm import ConvGemmFamily, CpuConvGemm
from tilescout.schedules.cpu.gemm.loop_nest import GatheredOperand, MicroPanel
from tilescout.schedules.cpu.gemm.micro_kernel import micro_kernel
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile
from tilescout.schedules.cpu.matrix import Matrix


@register
class CpuDirectConv(ConvGemmFamily):
    name = "direct"
    algo = "direct"

    def priority(self, work: Conv2d, target: Cpu) -> float:
        return 2

    def operand_a(self, conv: CpuConvGemm, knobs: Knobs) -> GatheredOperand:
        writer, run_steps = conv.writer, conv.run_steps

        def accumulate(tile: RegisterTile, strip: MicroPanel, panel: Matrix, upcoming: Sequence[Matrix]) -> None:
            origins = [conv.origin(strip.batch, strip.row + row) for row in range(tile.rows)]
            for run in writer.loop("run", strip.k_steps // run_steps):
                start = conv.run_start(strip.k_start // run_steps + run)
                rows = [Matrix(conv.image.array, origin + start, 0) for origin in origins]
                step = run * run_steps
                ahead = [each.at(step, 0) for each in upcoming]
                micro_kernel(writer, tile, rows, panel.at(step, 0), run_steps, knobs, upcoming=ahead)

        return GatheredOperand(accumulate)
