"""The format in which a chip holds and multiplies a model's floats."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from tilescout.backends.npu.planning.network import Network, Value
from tilescout.backends.npu.target import Npu
from tilescout.errors import TargetError, suggest
from tilescout.ir.dtypes import BLOCK_FLOATS, BYTES, FLOATS, HALVES, TYPES
from tilescout.ops import Matmul, Workload
from tilescout.ops.contraction import Contraction
from tilescout.ops.normalisations import Normalisation

# Workloads have no arrays in the narrower formats, so programs are written in this type, and timed in those.
_CARRIER = "bfloat16"


@dataclass(frozen=True)
class FloatFormat:
    chip: Npu
    # One of the unit's types. None if the chip has no floats, which then stay on the host.
    name: str | None

    @classmethod
    def of(cls, network: Network, chip: Npu, name: str | None) -> "FloatFormat":
        """By default the type of most of the model's arithmetic if the unit has it, and else a float that it has."""
        if name is not None and name not in chip.types:
            raise TargetError(f"The unit of {chip} lacks dtype={str(name)[:40]}. {suggest(name, chip.types)}")
        flops: Counter[str] = Counter()
        for work in (layer.work for layer in network.layers):
            if work and not work.light and work.dtype in FLOATS:
                flops[work.dtype] += work.flops
        preferred = (*(dtype for dtype, _ in flops.most_common(1)), *HALVES, *FLOATS, *BLOCK_FLOATS)
        return cls(chip, name or next((each for each in preferred if each in chip.types), None))

    @cached_property
    def machine(self) -> Npu:
        """The chip that programs are written for."""
        if self.name is None or self.name in FLOATS:
            return self.chip
        others = (unit for unit in self.chip.units if unit.dtype != _CARRIER)
        return dataclasses.replace(
            self.chip, units=(*others, dataclasses.replace(self.chip.unit(self.name), dtype=_CARRIER))
        )

    def element_bytes(self, dtype: str) -> float:
        return TYPES[self.name if self.name and dtype in FLOATS else dtype].bytes

    def size(self, value: Value) -> float:
        """In bytes, on the chip."""
        return value.size * self.element_bytes(value.dtype)

    def convert(self, work: Workload) -> Workload:
        """Vector units compute in float32 whatever is stored, so a formula keeps its types."""
        if isinstance(work, Contraction) and work.dtype == "uint8" and {*self.chip.types} & {*BYTES} == {"int8"}:
            # With the top bit flipped and the zero point moved to match, the products are the same.
            return work.replace(dtype="int8", zero_point=work.zero_point - 128, out_dtype=work.out_dtype)
        if self.name is None or work.dtype not in FLOATS or (work.light and not isinstance(work, Normalisation)):
            return work
        dtype = self.name if self.name in FLOATS else _CARRIER
        blocks = {"block_float": self.name} if self.name in BLOCK_FLOATS and isinstance(work, Matmul) else {}
        return work.replace(dtype=dtype, out_dtype=dtype, **blocks)
