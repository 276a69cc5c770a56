"""The families' knobs as a MetaSchedule space."""

import random
import weakref
from collections.abc import Mapping
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule, Trace, meta_schedule

from tilescout import backends
from tilescout.backends import Target, backend_of
from tilescout.backends.compiler import write_program
from tilescout.errors import ScheduleError, TuningError
from tilescout.ops.functions.function import as_workload
from tilescout.search import space as knob_space
from tilescout.search.metaschedule import traces
from tilescout.search.metaschedule.calls import guarded, running_search
from tilescout.search.metaschedule.cost_model import show_knobs
from tilescout.search.metaschedule.task import Task


@derived_object
class Space(meta_schedule.space_generator.PySpaceGenerator):
    """A sketch for each family that takes the task's function, with its knobs as sampled decisions.

    Parameters
    ----------
    family : str, optional
        Only this family.
    knobs : dict, optional
        Knobs to hold at these values. Families that lack one are left out.
    """

    def __init__(self, family: str | None = None, knobs: Mapping[str, Any] | None = None) -> None:
        self.family, self.knobs = family, knobs
        self._task: Task | None = None
        self._random = random.Random(0)
        self.sch_rules: list[Any] = []
        self.postprocs = [_Legal(weakref.proxy(self))]
        self.mutator_probs = {_MoveKnob(self._random): 1.0}

    @guarded
    def _initialize_with_tune_context(self, context: Any) -> None:
        if self._task is None or not self._task.module.same_as(context.mod):
            work, target = as_workload(context.mod), backends.resolve(context.target)
            try:
                space = knob_space.Space(work, target, self.family, self.knobs)
                space.require_any()
            except ScheduleError as error:
                # TVM has an error of that name, so ours would not keep its class.
                raise TuningError(str(error)) from None
            self._task = Task(space, context.mod, context.rand_state)
        self._random.seed(self._task.seed)

    @guarded
    def generate_design_space(self, module: Any) -> list[Any]:
        if (task := self._task) is None:
            raise TuningError("Space() needs a target. Give it to a TuneContext, or to tune_tir.")
        if search := running_search():
            if isinstance(search.builder, meta_schedule.builder.LocalBuilder) and search.builder._inst.f_build is None:
                raise TuningError(
                    "TVM's builder would compile the unscheduled function for every candidate of Space(), whose "
                    "programs are written from their knobs. Give builder=tilescout.metaschedule.Builder() too."
                )
            show_knobs(search.cost_model)
        sketches = (Trace(task.sketch(family)[0], {}) for family in task.space.families)
        return [traces.applied(each, module, self._random.randrange(1, 2**31 - 1)) for each in sketches]

    def clone(self) -> Any:
        twin = Space(self.family, self.knobs)
        twin._task = self._task
        return twin


def expand(schedule: Any, target: str | Target | Any) -> Any:
    """The IRModule of the program that a candidate of `Space` stands for. Any other schedule is its own.

    Parameters
    ----------
    schedule : Schedule or IRModule
        What `compile_tir` gives from one of TVM's databases, or what a builder is given.
    target : str, Target or tvm.target.Target
        The machine that it was tuned for.
    """
    module = schedule.mod if isinstance(schedule, Schedule) else schedule
    if not traces.has_knobs(module):
        return module
    chosen = traces.candidate_of(Schedule(module))
    space = knob_space.Space(traces.workload_of(module), backends.resolve(target), chosen.family)
    knobs = space.exact(chosen.family, chosen.knobs).knobs
    program = write_program(space.families[chosen.family], space.work, space.target, knobs)
    return backend_of(space.target).standalone(program, space.work, space.target)


@derived_object
class _Legal(meta_schedule.postproc.PyPostproc):
    """Refuses the knobs that their family's `check` does."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def _initialize_with_tune_context(self, context: Any) -> None:
        """Its owner has the task."""

    @guarded
    def apply(self, schedule: Any) -> bool:
        space, candidate = self._owner._task.space, traces.candidate_of(schedule)
        # A database may hold records from outside the space, and TVM's search fails if one of those is refused.
        return candidate.family not in space.families or space.legal(candidate)

    def clone(self) -> Any:
        return _Legal(self._owner)


@derived_object
class _MoveKnob(meta_schedule.mutator.PyMutator):
    def __init__(self, generator: random.Random) -> None:
        self._random = generator

    def _initialize_with_tune_context(self, context: Any) -> None:
        """Its owner seeds it."""

    @guarded
    def apply(self, trace: Any, _: Any) -> Any:
        if not (free := [step for step in traces.sampling_steps(trace) if len(step.attrs[0]) > 1]):
            return None
        step = self._random.choice(free)
        count = len(step.attrs[0])
        return trace.with_decision(
            step, (int(trace.get_decision(step)) + self._random.randrange(1, count)) % count, True
        )

    def clone(self) -> Any:
        return _MoveKnob(self._random)
