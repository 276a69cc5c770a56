"""MetaSchedule's own space for CPUs, with the decisions that its rules would sample as knobs.

It takes any operator, and a user's own function. `sketch` picks one of the loop structures that the rules give;
`tile1_2` is the third factor of the second loop that they split, counting from the outermost, which takes the rest.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator
from typing import Any

import tvm
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule import _ffi_api

from tilescout.backends import Target
from tilescout.errors import ScheduleError
from tilescout.family import STOCK, Family, Knobs, Ranges
from tilescout.ops import Workload

_STEMS = {"SamplePerfectTile": "tile", "SampleCategorical": "unroll", "SampleComputeLocation": "location"}
# Inlined, at the root, or under one of the consumer's first loops. MetaSchedule moves it to the nearest legal place.
_LOCATIONS = range(-2, 8)


def tune_context(module: Any, target: Any, generator: Any, strategy: Any = None, seed: int = 1) -> Any:
    """A silent TuneContext. Its own constructor imports every tensor intrinsic that TVM has, which takes over 30 s."""
    context = meta_schedule.TuneContext.__new__(meta_schedule.TuneContext)
    settings = module, target, generator, strategy, "main", 1, seed, lambda *message: None
    context.__init_handle_by_constructor__(_ffi_api.TuneContext, *settings)
    _ffi_api.TuneContextInitialize(context)
    return context


def rules_target(target: Target) -> Any:
    """TVM makes a target's default rules even beside a user's, and those with intrinsics need the slow import."""
    if target.kind == "cpu":
        return _plain_cpu(target.threads)
    if target.kind == "cuda" and "tvm.s_tir.tensor_intrin.cuda" not in sys.modules:
        # The last architecture for which it leaves tensor cores out.
        return tvm.target.Target(dict(target.tvm_target().export()) | {"arch": "sm_70"})
    return target.tvm_target()


def _plain_cpu(threads: int) -> Any:
    return tvm.target.Target({"kind": "llvm", "num-cores": threads})


def _rules_without_fusion() -> list[Any]:
    """The usual tiling moves a sum's consumer into its loops, and raises if that also reads a later block."""
    tiling = meta_schedule.schedule_rule.MultiLevelTiling
    usual = meta_schedule.ScheduleRule.create("llvm")
    return [tiling("SSRSRS", max_innermost_factor=64) if isinstance(rule, tiling) else rule for rule in usual]


class _Sketches:
    def __init__(self, work: Workload, threads: int) -> None:
        self.module = tvm.IRModule({"main": work.definition()})
        target = _plain_cpu(threads)
        for rules in ("llvm", _rules_without_fusion()):
            self.generator = meta_schedule.space_generator.PostOrderApply(sch_rules=rules)
            with contextlib.suppress(tvm.s_tir.ScheduleError):
                schedules = tune_context(self.module, target, self.generator).generate_design_space()
                break
        else:
            raise ScheduleError("MetaSchedule's rules fail on its loops.")
        self.traces = [schedule.trace.simplified(False) for schedule in schedules]
        self.ranges: Ranges = {"sketch": list(range(len(self.traces)))}
        # Each split loop's extent, and the knobs of its factors.
        self.tiles: dict[str, tuple[int, list[str]]] = {}
        for trace in self.traces:
            for name, step in _samples(trace):
                if name not in self.tiles and name not in self.ranges:
                    self._add_knobs(name, step, trace.get_decision(step))

    def _add_knobs(self, name: str, step: Any, decision: Any) -> None:
        if name.startswith("unroll"):
            self.ranges[name] = list(map(int, step.attrs[0]))
        elif name.startswith("location"):
            self.ranges[name] = list(_LOCATIONS)
        else:
            extent, (count, most_innermost) = math.prod(map(int, decision)), map(int, step.attrs)
            small = [factor for factor in range(1, math.isqrt(extent) + 1) if extent % factor == 0]
            divisors = sorted({*small, *(extent // factor for factor in small)})
            factors = [f"{name}_{level}" for level in range(1, count)] if extent > 1 else []
            self.tiles[name] = extent, factors
            for factor in factors:
                limited = factor == factors[-1] and most_innermost > 0
                self.ranges[factor] = [each for each in divisors if not limited or each <= most_innermost]

    def decision(self, name: str, step: Any, knobs: Knobs) -> Any:
        if name not in self.tiles:
            return self.ranges[name].index(knobs[name]) if name.startswith("unroll") else knobs[name]
        # MetaSchedule works the outermost factor out, and mends any that a loop of another length cannot take.
        return [knobs.get(f"{name}_{level}", 1) for level in range(int(step.attrs[0]))]


_sketches = functools.lru_cache(maxsize=64)(_Sketches)


def _samples(trace: Any) -> Iterator[tuple[str, Any]]:
    for kind, stem in _STEMS.items():
        for number, step in enumerate(step for step in trace.insts if step.kind.name == kind):
            yield f"{stem}{number}", step


class Stock(Family[Workload, Target]):
    name = STOCK
    target = "cpu"

    def knobs(self, work: Workload, target: Target) -> Ranges:
        if target.kind != self.target:
            what = f"{work.op} with coded weights" if work.has_coded_weights else work.op
            raise ScheduleError(f"it schedules for CPUs only, and no other family takes {what} on {target}.")
        if not all(operand.size for operand in (*work.inputs, work.output)):
            raise ScheduleError("an operand is empty.")
        return _sketches(work, target.threads).ranges

    def default(self, work: Workload, target: Target) -> Knobs:
        """A register tile of four rows by a few vectors, on the last two loops that are not sums."""
        sketches = _sketches(work, target.threads)
        wanted = {name: 64 if name.startswith("unroll") else -1 for name in sketches.ranges if name[0] in "ul"}
        spatial = [factors[-1] for _, factors in sketches.tiles.values() if len(factors) == 3]
        return wanted | dict(zip(reversed(spatial), (32, 4), strict=False))

    def check(self, work: Workload, target: Target, knobs: Knobs) -> None:
        for extent, factors in _sketches(work, target.threads).tiles.values():
            if extent % math.prod(knobs[factor] for factor in factors):
                raise ScheduleError(f"The product of {' and '.join(factors)} must divide {extent}.")

    def features(self, work: Workload, target: Target, knobs: Knobs) -> dict[str, float]:
        tiles = [[knobs[name] for name in factors] for _, factors in _sketches(work, target.threads).tiles.values()]
        spatial = [factors for factors in tiles if len(factors) == 3]
        levels = {f"elements_{level}": math.prod(math.prod(each[level:]) for each in spatial) for level in range(3)}
        inner_sum = math.prod(factors[0] for factors in tiles if len(factors) == 1)
        return levels | {"innermost": spatial[-1][-1] if spatial else 1, "inner_terms": inner_sum}

    def schedule(self, work: Workload, target: Target, knobs: Knobs) -> Any:
        sketches = _sketches(work, target.threads)
        trace = sketches.traces[knobs["sketch"]]
        for name, step in list(_samples(trace)):
            trace = trace.with_decision(step, sketches.decision(name, step, knobs), False)
        schedule = tvm.s_tir.Schedule(sketches.module)
        trace.apply_to_schedule(schedule, False)
        schedule.enter_postproc()
        for postprocessor in sketches.generator.postprocs:
            # A loop of varying length, as in adaptive pooling, troubles only MetaSchedule's own cost model.
            if not (
                isinstance(postprocessor, meta_schedule.postproc.DisallowDynamicLoop) or postprocessor.apply(schedule)
            ):
                raise ScheduleError(f"MetaSchedule's {postprocessor} refuses these knobs.")
        return schedule
