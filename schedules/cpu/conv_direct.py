"""Direct convolution: output channels blocked to the vector width, and windows read from the image where they lie."""

from tilescout.ops.conv2d import Conv2d
from tilescout.schedules.cpu.matrix import Matrix
from tilescout.schedules.cpu.multiply import multiply
from tilescout.schedules.cpu.product import Gathered, Piece
from tilescout.schedules.cpu.tile import RegisterTile
from tilescout.schedules.cpu.windows import WindowFamily, Windows
from tilescout.space import Knobs, register
from tilescout.targets.cpu import Cpu


@register
class Direct(WindowFamily):
    name = "direct"
    algo = "direct"

    def priority(self, work: Conv2d, target: Cpu) -> float:
        return 2

    def left(self, windows: Windows, knobs: Knobs) -> Gathered:
        writer, run_steps = windows.writer, windows.run_steps

        def accumulate(tile: RegisterTile, strip: Piece, panel: Matrix, fetch: Matrix | None) -> None:
            corners = [windows.corner(strip.batch, strip.number * knobs["rows"] + row) for row in range(tile.rows)]
            for run in writer.loop("run", strip.steps // run_steps):
                start = windows.run_start(strip.first_step // run_steps + run)
                rows = [Matrix(windows.image.array, corner + start, 0) for corner in corners]
                step = run * run_steps
                multiply(writer, tile, rows, panel.at(step, 0), run_steps, knobs, fetch=fetch and fetch.at(step, 0))

        return Gathered(accumulate)
