"""Attention's score and mask in a GPU thread."""

from collections.abc import Mapping

from tilescout.intrinsics import ptx
from tilescout.intrinsics.ptx.arithmetic import CudaEmitter
from tilescout.ir.builder import Index
from tilescout.ir.emitter import Value
from tilescout.ir.expression import Load
from tilescout.ops import Attention
from tilescout.ops.attention.scores import ScoreSite
from tilescout.schedules.cuda.common.vectors import load_element
from tilescout.schedules.cuda.common.writer import KernelWriter


class _TensorCoreEmitter(CudaEmitter):
    """For probabilities that are then rounded to 16 bits, which loses as much as the hardware's own tanh does."""

    def apply(self, name: str, *values: Value) -> Value:
        if name == "tanh" and self.type_of(values[0]) == "float32":
            return ptx.value("tanh.approx.f32 $result, $x;", "float32", x=values[0])
        return super().apply(name, *values)


def score_site(
    writer: KernelWriter,
    work: Attention,
    origin: Mapping[Load, Index],
    steps: Mapping[Load, Index],
    rounded: bool,
    inside: bool = False,
) -> ScoreSite:
    """`rounded` says that the probabilities go to the tensor cores."""
    emitter = (_TensorCoreEmitter if rounded else CudaEmitter)(
        lambda name, value: writer.variable(name, value).value, writer.let
    )
    return ScoreSite(
        work, emitter, lambda name, offset: load_element(writer.array(name), offset), origin, steps, inside=inside
    )
