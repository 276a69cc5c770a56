"""Collectives among the chips of one machine. Each operand has a row for each chip."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tilescout.ir.dtypes import BYTES, FLOATS, TYPES, is_float, numpy_type, working_type
from tilescout.ir.operand import Operand
from tilescout.ops.fields import TypeName, choice, field, whole, workload_class
from tilescout.ops.workload import Workload

if TYPE_CHECKING:
    from tilescout.backends import Target

_TYPES = choice(*FLOATS, "int32", *BYTES)


@workload_class
class Collective(Workload):
    """A tensor is cut into a shard for each chip. The last shards may be short or empty."""

    form = "collective"
    # The target's identity has the number of chips.
    hints = ("chips",)
    # One that is too large to run can still be timed.
    most_elements = 2**62

    bytes: int = field(whole(1, 2**48), "The size of the whole tensor.")
    dtype: TypeName = field(_TYPES, "The type of the tensor, in which sums are sent too.", default="float32")
    out_dtype: TypeName = field(_TYPES, "The same as `dtype`.", default=None)
    chips: int = field(whole(0), "The number of chips. With 0, the target's.", default=0)

    @property
    def reduces(self) -> bool:
        return self.op != AllGather.op

    @property
    def gathers(self) -> bool:
        return self.op != ReduceScatter.op

    @property
    def elements(self) -> int:
        return self.bytes // numpy_type(self.dtype).itemsize

    @property
    def shard(self) -> int:
        return -(-self.elements // max(self.chips, 1))

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (Operand("x", (self.chips, self.elements if self.reduces else self.shard), self.dtype),)

    @property
    def output(self) -> Operand:
        return Operand("out", (self.chips, self.elements if self.gathers else self.shard), self.dtype)

    @property
    def flops(self) -> int:
        return self.reduces * max(self.chips - 1, 0) * self.elements

    def on(self, target: "Target") -> Self:
        self._require(target.modelled, f"a collective is for an NPU of several chips, such as npu:t3000, not {target}.")
        self._require(self.chips in (0, target.chips), f"chips={self.chips}, but {target} has {target.chips}.")
        return self if self.chips else self.replace(chips=target.chips)

    def sample_inputs(self, seed: int = 0) -> dict[str, np.ndarray]:
        self._require(self.chips, "its operands have a row for each chip. Say how many, as in chips=8.")
        return super().sample_inputs(seed)

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        x = arrays["x"].astype(np.float64 if is_float(self.dtype) else self.dtype)
        tensor = x.sum(axis=0, dtype=x.dtype) if self.reduces else x.ravel()[: self.elements]
        if self.gathers:
            return np.tile(tensor, (self.chips, 1))
        return np.pad(tensor, (0, self.output.size - self.elements)).reshape(self.output.shape)

    def tolerance(self, expected: np.ndarray) -> np.ndarray | float:
        """Each chip rounds the partial sum that it passes on, whose size is at most the result's and a random walk."""
        if not (self.reduces and is_float(self.dtype)):
            return 0.0
        return TYPES[self.dtype].epsilon * self.chips**0.5 * (np.abs(expected) + 2 * self.chips**0.5)

    def _validate(self) -> None:
        itemsize = numpy_type(self.dtype).itemsize
        self._require(self.bytes % itemsize == 0, f"bytes must be a multiple of {itemsize} for {self.dtype}.")
        self._require(self.out_dtype == self.dtype, "out_dtype must be the same as dtype.")
        self._require(not (self.reduces and self.dtype in BYTES), f"sums of {self.dtype} overflow. Use dtype=int32.")

    def _compute(self, tensors: dict[str, Any]) -> Any:
        from tvm import te, tirx

        x, shard = tensors["x"], self.shard
        if not self.reduces:
            return te.compute(self.output.shape, lambda chip, place: x[place // shard, place % shard], name=self.op)
        source = te.reduce_axis((0, self.chips), "source")
        total = te.compute(
            (self.elements,), lambda place: te.sum(x[source, place].astype(working_type(self.dtype)), source), "sums"
        )

        def element(chip: Any, place: Any) -> Any:
            place = place if self.gathers else chip * shard + place
            return tirx.if_then_else(place < self.elements, total[place].astype(self.dtype), tirx.const(0, self.dtype))

        return te.compute(self.output.shape, element, name=self.op)


@workload_class
class AllGather(Collective):
    """Each chip has a shard, and gets the whole tensor."""

    op = "all_gather"


@workload_class
class ReduceScatter(Collective):
    """Each chip has a tensor, and gets its shard of their sum. Past the tensor's end, a shard holds zeros."""

    op = "reduce_scatter"


@workload_class
class AllReduce(Collective):
    """Each chip has a tensor, and gets their sum."""

    op = "all_reduce"


COLLECTIVES = (AllGather, ReduceScatter, AllReduce)
