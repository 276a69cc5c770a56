"""A convolution whose taps are each moved by an offset of their own."""

import itertools
import math

import numpy as np

from tilescout.ir.builder import ceil_div
from tilescout.ir.operand import Operand
from tilescout.ir.sizes import Extent
from tilescout.ops.fields import workload_class
from tilescout.ops.flat import Windowed, flat
from tilescout.ops.layers import PANEL


@workload_class
class DeformableConv(Windowed):
    """Of channels-last images, which are sampled bilinearly and are zero outside. The other operands are:

    weights   [group, panel, tap, channel of the group, column of the panel]
    offsets   [pixel, offset group, tap, (down, across)]
    mask      [pixel, offset group, tap], if it is `masked`: a factor for each sample
    """

    op = "deform_conv"

    images: Extent
    channels: int
    out_channels: int
    groups: int
    offset_groups: int
    masked: bool

    @property
    def pixels(self) -> Extent:
        """Of the output, in all the images."""
        return self.images * math.prod(self.out_size)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def terms(self) -> int:
        """Of each sum."""
        return self.taps * self.channels // self.groups

    @property
    def columns(self) -> int:
        """The output channels of a group."""
        return self.out_channels // self.groups

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, PANEL)

    @property
    def run(self) -> int:
        """So many neighbouring terms are sampled at one point."""
        return math.gcd(self.channels // self.groups, self.channels // self.offset_groups)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        points = self.pixels * self.offset_groups * self.taps
        x, weights = self.images * math.prod(self.size) * self.channels, self.groups * self.panels * self.terms * PANEL
        return flat(self.dtype, x=x, weights=weights, offsets=2 * points, **{"mask": points} if self.masked else {})

    @property
    def output(self) -> Operand:
        return self._out(self.pixels * self.out_channels)

    @property
    def flops(self) -> int:
        return 2 * self.output.size * self.terms

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        shape = (self.images, *self.out_size, self.offset_groups, *self.kernel)
        x = self._wide(arrays["x"]).reshape(self.images, *self.size, self.offset_groups, -1)
        x, offsets = (
            np.pad(x, [(0, 0), (1, 2), (1, 2), (0, 0), (0, 0)]),
            self._wide(arrays["offsets"]).reshape(*shape, 2),
        )
        image, *position, group, down, across = np.indices(shape, sparse=True)
        sides = []
        for axis, tap in enumerate((down, across)):
            place = self.source(axis, position[axis], tap)
            whole, part = np.divmod(np.nan_to_num(place + offsets[..., axis], nan=-1).clip(-1, self.size[axis]) + 1, 1)
            sides.append([(whole.astype(int), 1 - part), (whole.astype(int) + 1, part)])
        mask = arrays["mask"].reshape(shape) if self.masked else 1
        corners = (x[image, y, z, group] * (a * b * mask)[..., None] for (y, a), (z, b) in itertools.product(*sides))
        samples = np.sum(list(corners), 0)
        samples = np.moveaxis(samples, 3, 5).reshape(self.pixels, self.taps, self.groups, -1)
        weights = arrays["weights"].reshape(self.groups, self.panels, self.taps, -1, PANEL)
        sums = np.einsum("ptgc,gntcl->pgnl", samples, weights).reshape(self.pixels, self.groups, -1)
        return sums[..., : self.columns].reshape(-1)
