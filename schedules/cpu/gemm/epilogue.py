"""What happens to a vector of sums between the registers and the output."""

from collections.abc import Callable

from tilescout.intrinsics.cpu import elementary
from tilescout.intrinsics.cpu.vector import narrow, widen
from tilescout.intrinsics.requantise import requantise
from tilescout.ir.builder import Index
from tilescout.ir.vectors import Expression, convert, lanes_of, splat
from tilescout.ops.contraction import BYTE_TYPES, Contraction
from tilescout.schedules.cpu.writer import Array, Writer


class Epilogue:
    """Applies scale, bias, residual and activation, and stores. `arrays` has the workload's operands by name."""

    def __init__(self, writer: Writer, work: Contraction, arrays: dict[str, Array]) -> None:
        self._writer, self._work, self._arrays = writer, work, arrays
        self.out = arrays["out"]

    def store_channels(self, sums: Expression, place: Index, channel: Index, valid: int | None = None) -> None:
        """For a vector that runs along the output channels."""
        self._store(sums, place, valid, lambda array: array.load(channel, lanes_of(sums), valid))

    def store_pixels(self, sums: Expression, place: Index, channel: Index, valid: int | None = None) -> None:
        """For a vector within one output channel."""
        self._store(sums, place, valid, lambda array: splat(array.load(channel), lanes_of(sums)))

    def _store(
        self, value: Expression, place: Index, valid: int | None, by_channel: Callable[[Array], Expression]
    ) -> None:
        work, arrays, let = self._work, self._arrays, self._writer.let
        to_bytes = work.out_dtype in BYTE_TYPES
        if work.scaled and not to_bytes:
            value = convert(value, "float32") * by_channel(arrays["scale"])
        if work.bias:
            bias = arrays["bias"]
            value = value + (by_channel(bias) if bias.dtype == "int32" else widen(by_channel(bias), bias.dtype))
        if work.residual:
            value = value + widen(arrays["residual"].load(place, lanes_of(value), valid), work.out_dtype)
        value = value if work.act == "none" else elementary.CpuEmitter(let).apply(work.act, value)
        if to_bytes:
            value = requantise(let, value, by_channel(arrays["scale"]), work.out_zero_point, work.out_dtype)
        self.out.store(place, narrow(let, value, work.out_dtype), valid)
