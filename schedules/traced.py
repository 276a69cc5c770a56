"""What the families `traced` share: a contraction's definition, read as the GEMM that their steps tile."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import tvm
from tvm import tirx

from tilescout.errors import ScheduleError
from tilescout.family import Family, TargetT
from tilescout.ir.operand import Operand
from tilescout.ops.contraction import Contraction
from tilescout.ops.workload import Workload

OPERATORS = ("matmul", "conv2d", "conv2d_transpose")


class TracedFamily(Family[Workload, TargetT]):
    """Made only of schedule primitives. It builds more slowly than a written family, so it must be named."""

    name = "traced"
    on_request = True


@dataclass(frozen=True)
class Sum:
    """The block that sums products. An axis is a position among its loops."""

    name: str
    extents: tuple[int, ...]
    spatial: tuple[int, ...]
    summed: tuple[int, ...]
    # The axis of the output's channels, and the last of the other spatial axes.
    column: int
    row: int
    # The weights' number of axes, and which of them the columns walk.
    weight_rank: int
    weight_column: int
    # The spatial axes that the weights vary along beside the columns.
    batch: tuple[int, ...]
    # Whether every index is a bare axis, which `pad_einsum` needs.
    is_einsum: bool
    # The left operand and the weights.
    factors: tuple[Operand, Operand]
    # Whether other blocks follow it, and whether they take many instructions.
    has_epilogue: bool
    is_curved: bool

    @classmethod
    @functools.lru_cache(maxsize=64)
    def of(cls, work: Workload) -> Self:
        if not all(operand.size for operand in (*work.inputs, *work.outputs)):
            raise ScheduleError("an operand is empty.")
        schedule = tvm.s_tir.Schedule(work.definition())
        blocks = list(map(schedule.get, schedule.get_child_blocks(schedule.get_sblock("root"))))
        sums = [block for block in blocks if block.init is not None]
        if len(sums) != 1 or len(sums[0].reads) != 2:
            raise ScheduleError("its definition is not one sum of products of two operands.")
        [block] = sums
        axes, variables = block.iter_vars, [axis.var for axis in block.iter_vars]
        spatial = tuple(number for number, axis in enumerate(axes) if axis.iter_type == tirx.IterVar.DataPar)
        walks = [_axes_in(each.min, variables) for each in block.reads[1].region]
        if isinstance(work, Contraction):
            if block.reads[1].source.name != work.factors[1]:
                raise ScheduleError("its definition is not one sum of products of two operands.")
            column, factors, is_curved = work.channel_axis, work.inputs[:2], work.epilogue.is_curved
        else:
            column, factors, is_curved = len(spatial) - 1, _own_factors(work, blocks, spatial), len(blocks) > 1
        others = [axis for axis in spatial if axis != column]
        return cls(
            block.name_hint,
            tuple(int(axis.dom.extent) for axis in axes),
            spatial,
            tuple(range(len(spatial), len(axes))),
            column,
            others[-1],
            len(walks),
            max(range(len(walks)), key=lambda axis: (column in walks[axis], -len(walks[axis]))),
            tuple(axis for axis in others if any(axis in each for each in walks)),
            work.op == "matmul" or not isinstance(work, Contraction),
            (factors[0], factors[1]),
            not block.same_as(blocks[-1]),
            is_curved,
        )

    @property
    def terms(self) -> int:
        return math.prod(self.extents[axis] for axis in self.summed)


def _own_factors(work: Workload, blocks: list[Any], spatial: tuple[int, ...]) -> tuple[Operand, ...]:
    """Those of a user's definition, if it is a product of two inputs, and then a chain of elementwise blocks."""
    first, inputs = blocks[0], {each.name: each for each in work.inputs}
    variables = [axis.var for axis in first.iter_vars]
    walks = [[_axes_in(each.min, variables) for each in read.region] for read in first.reads]
    bare = all(isinstance(each.min, tirx.Var) for read in first.reads for each in read.region)
    if first.init is None or not bare or any(each.source.name not in inputs for each in first.reads):
        raise ScheduleError("its first stage is not a product of two inputs that are indexed by bare axes.")
    left, right = (set().union(*each) for each in walks)
    row, column, term = len(variables) - 3, len(variables) - 2, len(variables) - 1
    if len(spatial) != term or not (row in left - right and column in right - left and term in left & right):
        raise ScheduleError(
            "it must sum one axis of left * right, with left's rows and right's columns as the last two."
        )
    shapes = {tuple(map(int, each.writes[0].source.ty.shape)) for each in blocks}
    if len(work.outputs) > 1 or len(shapes) > 1:
        raise ScheduleError("what follows its product is not elementwise, with one output.")
    return tuple(inputs[each.source.name] for each in first.reads)


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def nearest_divisor(number: int, wanted: float) -> int:
    return min(divisors(number), key=lambda each: abs(math.log(each / wanted)))


def index_map(function: Callable[..., Any], rank: int) -> Any:
    """With short names for its indices, since it is printed."""
    indices = [tirx.Var(f"i{axis}", "int32") for axis in range(rank)]
    return tirx.IndexMap(indices, function(*indices), None)


def _axes_in(index: Any, variables: list[Any]) -> set[int]:
    used = tirx.analysis.undefined_vars(index)
    return {number for number, variable in enumerate(variables) if any(variable.same_as(each) for each in used)}
