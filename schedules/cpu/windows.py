"""A convolution as a product: a row for each output pixel's window, and a column for each output channel."""

from abc import abstractmethod

from tilescout.intrinsics.vector import Expression
from tilescout.ops.conv2d import Conv2d
from tilescout.schedules.cpu.blocking import Product
from tilescout.schedules.cpu.channels_last import Outlet, read_image
from tilescout.schedules.cpu.contraction import Frame
from tilescout.schedules.cpu.matrix import choose
from tilescout.schedules.cpu.panels import Panels, unit_for
from tilescout.schedules.cpu.product import Left, write_product
from tilescout.schedules.cpu.tasks import unflatten
from tilescout.schedules.cpu.tile import RegisterTile
from tilescout.schedules.writer import Array, Index, Writer, ceil_div, smaller
from tilescout.space import Family, Knobs, Program, Ranges
from tilescout.targets.cpu import Cpu

# A run of this many steps hides the start of its loop. Joining longer ones would only make the cache blocks coarse.
_LONG_RUN = 128


def product_of(work: Conv2d, target: Cpu) -> Product:
    """A window is several runs that are dense in a channels-last image. The product's `step_multiple` is one run."""
    unit = unit_for(work, target)
    tap = ceil_div(work.group_ic, unit.depth)
    joined = work.groups == 1 and work.dilation[1] == 1 and tap < _LONG_RUN
    run = tap * work.kernel[1] if joined else tap
    pixels, steps = work.n * work.out_h * work.out_w, tap * work.kernel[0] * work.kernel[1]
    return Product(target, work.groups, pixels, work.group_oc, steps, unit, run)


class Windows:
    """Opens the program, and says where each window's runs lie."""

    def __init__(self, work: Conv2d, target: Cpu, knobs: Knobs) -> None:
        self.work, self.product = work, product_of(work, target)
        self.run_steps = self.product.step_multiple
        self.runs = self.product.steps // self.run_steps
        terms, width = self.product.steps * self.product.unit.depth, knobs["vectors"] * target.lanes
        self.panels = Panels(work, target, work.groups, terms, work.group_oc, width)
        self.frame = Frame(work, self.panels.operand("weight_panels"), self._lay_out)
        self.writer = self.frame.writer
        self.image = read_image(self.frame, work, target, self.product.unit, work.pad)

    def corner(self, group: Index, pixel: Index) -> Index:
        """Where an output pixel's window starts in the image."""
        work = self.work
        image, row, column = unflatten(self.writer, pixel, image=work.n, row=work.out_h, column=work.out_w)
        return self.writer.let("corner", self.image.place(image, row * work.stride[0], column * work.stride[1], group))

    def run_start(self, run: Index) -> Index:
        """From the window's corner."""
        rows, dilation = self.work.kernel[0], self.work.dilation
        row, column = unflatten(self.writer, run, tap_row=rows, tap_column=self.runs // rows)
        return self.writer.let("run_start", self.image.place(0, row * dilation[0], column * dilation[1]))

    def _lay_out(self, writer: Writer, weight: Array, laid_out: Array) -> None:
        work = self.work
        taps = work.kernel[0] * work.kernel[1]
        padded = self.panels.terms // taps

        def element(group: Index, term: Index, column: Index) -> Expression:
            channel = smaller(term % padded, work.group_ic - 1)
            value = weight.load(((group * work.group_oc + column) * work.group_ic + channel) * taps + term // padded)
            return value if padded == work.group_ic else choose(term % padded < work.group_ic, value, weight.zeros(1))

        self.panels.fill_by_element(writer, laid_out, element)


class WindowFamily(Family[Conv2d, Cpu]):
    """A family that multiplies windows by packed weights. Subclasses say how the windows reach the register tile."""

    op = "conv2d"
    target = "cpu"

    @abstractmethod
    def left(self, windows: Windows, knobs: Knobs) -> Left: ...

    def knobs(self, work: Conv2d, target: Cpu) -> Ranges:
        return product_of(work, target).ranges() | {"prefetch": [0, 8, 32]}

    def default(self, work: Conv2d, target: Cpu) -> Knobs:
        return product_of(work, target).default(copies_right=False)

    def check(self, work: Conv2d, target: Cpu, knobs: Knobs) -> None:
        product_of(work, target).check(knobs)

    def features(self, work: Conv2d, target: Cpu, knobs: Knobs) -> dict[str, float]:
        return product_of(work, target).features(knobs)

    def schedule(self, work: Conv2d, target: Cpu, knobs: Knobs) -> Program:
        windows = Windows(work, target, knobs)
        frame, panels = windows.frame, windows.panels
        outlet = Outlet(frame, work, target)

        def store(tile: RegisterTile, group: Index, pixel: Index, column: Index) -> None:
            panels.correct(tile, frame.weights, group, column)
            for row, vector in tile.places():
                channel = group * work.group_oc + column + vector * target.lanes
                outlet.store(tile[row, vector], pixel + row, channel, tile.widths[vector])

        write_product(
            frame.writer, windows.product, knobs, self.left(windows, knobs), panels.side(frame.weights), store
        )
        outlet.finish()
        return frame.program()
