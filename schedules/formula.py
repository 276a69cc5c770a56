"""Pieces of arithmetic that the layers of every target share."""

from functools import partial

from tvm import tirx

from tilescout.ir.emitter import Emitter
from tilescout.ir.vectors import Expression, constant_like

# NaN if either operand is.
maximum, minimum = (partial(Emitter().apply, name) for name in ("maximum", "minimum"))


def clamped(given: Expression, extent: int) -> Expression:
    """An index that may count from the end, or be out of range, as one that is safe to use."""
    forward = tirx.Select(given < 0, given + extent, given)
    return tirx.min(tirx.max(forward, constant_like(0, given)), constant_like(extent - 1, given))
