"""What runs on one chip: a shard of a workload, and the passes that combine shards. A call gives the module."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import te, tirx

from tilescout.backends.npu.target import Npu
from tilescout.family import Family, Knobs
from tilescout.ir.dtypes import working_type
from tilescout.ops import Attention, Matmul, Workload


@dataclass(frozen=True)
class Local:
    """A workload under a family's default."""

    family: type[Family[Any, Npu]]
    work: Workload
    chip: Npu

    def __call__(self) -> Any:
        return _instance(self.family).schedule(self.work, self.chip, _default(self)[0]).module

    def __str__(self) -> str:
        return str(self.work)

    @property
    def seconds(self) -> float:
        return _default(self)[1]


@functools.cache
def _instance(family: type[Family[Any, Npu]]) -> Family[Any, Npu]:
    return family()


@functools.lru_cache(maxsize=1024)
def _default(kernel: Local) -> tuple[Knobs, float]:
    family = _instance(kernel.family)
    knobs = family.default(kernel.work, kernel.chip)
    family.check(kernel.work, kernel.chip, knobs)
    return knobs, family.estimate(kernel.work, kernel.chip, knobs) or 0.0


@dataclass(frozen=True)
class Add:
    dtype: str
    count: int
    elements: int

    def __call__(self) -> Any:
        terms = [te.placeholder((self.elements,), self.dtype, f"term_{number}") for number in range(self.count)]

        def element(place: Any) -> Any:
            return _total([each[place].astype(working_type(self.dtype)) for each in terms]).astype(self.dtype)

        return _module(*terms, te.compute((self.elements,), element, name="add"))


@dataclass(frozen=True)
class FinishSums:
    """A matmul's epilogue, on sums that are complete."""

    work: Matmul

    def __call__(self) -> Any:
        work = self.work
        sums = te.placeholder(work.output.shape, work.sum_dtype, "sums")
        tensors = {each.name: te.placeholder(each.shape, each.dtype, each.name) for each in work.inputs[2:]}

        def element(*index: Any) -> Any:
            return work.epilogue.element([sums(*index)], tensors, index).astype(work.out_dtype)

        return _module(sums, *tensors.values(), te.compute(work.output.shape, element, name="epilogue"))


@dataclass(frozen=True)
class Merge:
    """Softmax states. Each counts by the exponential of its row max less the largest, which cannot overflow."""

    v_dim: int
    count: int
    rows: int

    def __call__(self) -> Any:
        shape, v_dim = (self.rows, self.v_dim + 2), self.v_dim
        states = [te.placeholder(shape, "float32", f"state_{number}") for number in range(self.count)]
        largest = te.compute(
            shape[:1], lambda row: functools.reduce(tirx.max, (each[row, v_dim] for each in states)), name="row_max"
        )

        def element(row: Any, column: Any) -> Any:
            merged = _total([each[row, column] * tirx.exp(each[row, v_dim] - largest[row]) for each in states])
            return tirx.Select(tirx.EQ(column, v_dim), largest[row], merged)

        return _module(*states, te.compute(shape, element, name="merge"))


@dataclass(frozen=True)
class Normalise:
    """Attention's result, from softmax states that have seen every key."""

    work: Attention
    rows: int

    def __call__(self) -> Any:
        work = self.work
        state = te.placeholder((self.rows, work.v_dim + 2), "float32", "state")

        def element(row: Any, column: Any) -> Any:
            return (state[row, column] / tirx.max(state[row, work.v_dim + 1], work.least_row_sum)).astype(
                work.out_dtype
            )

        return _module(state, te.compute((self.rows, work.v_dim), element, name="normalise"))


def _total(terms: Sequence[Any]) -> Any:
    return sum(terms[1:], terms[0])


def _module(*tensors: Any) -> Any:
    return tvm.IRModule({"main": te.create_prim_func(list(tensors))})
