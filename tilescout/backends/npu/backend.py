"""The backend for NPUs that are given by a description. Times are modelled, and the host checks the values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilescout.backends.backend import Backend, Compiler, PlanOptions

if TYPE_CHECKING:
    from tilescout.backends.npu.target import Npu
    from tilescout.family import Program
    from tilescout.ir.routine import Routine
    from tilescout.logs.record import Record
    from tilescout.logs.store import Store
    from tilescout.measure.runner import Runner
    from tilescout.ops import Workload
    from tilescout.search.build import Choice


class NpuBackend(Backend["Npu"]):
    host = "cpu"
    has_block_floats = True
    links_bundles = True
    placement_knobs = ("input_in", "weight_in", "out_in")

    def names(self) -> list[str]:
        from tilescout.backends.npu.target import names

        return names()

    def resolve(self, variant: str, threads: int | None) -> Npu:
        from tilescout.backends.npu.target import resolve

        return resolve(variant, threads)

    def load_families(self) -> None:
        import tilescout.schedules.npu  # noqa: F401

    def compiler(self) -> Compiler[Npu]:
        from tilescout.backends.npu.compiler import compile_program

        return compile_program

    def runner_class(self) -> type[Runner]:
        from tilescout.backends.npu.runner import NpuRunner

        return NpuRunner

    def explain(self, choice: Choice, records: Sequence[Record], profile: bool) -> dict[str, Any]:
        from tilescout.backends.npu.explanation.kernel import details

        return details(choice)

    def modelled_seconds(self, program: Program, work: Workload, target: Npu) -> float:
        from tilescout.backends.npu.compiler import program_figures

        return program_figures(program, work, target)["seconds"]

    def layer_details(self, choice: Choice) -> dict[str, Any]:
        from tilescout.backends.npu.estimate import placement

        return {"modelled": placement(choice)}

    def plan_model(
        self, model: Any, shapes: Mapping[str, Any] | None, target: Npu, store: Store, options: PlanOptions
    ) -> dict[str, Any]:
        from tilescout.backends.npu.explanation.model import plan_facts
        from tilescout.backends.npu.explanation.parallel import parallel_facts
        from tilescout.backends.npu.planning.formats import FloatFormat
        from tilescout.backends.npu.planning.network import read_network
        from tilescout.backends.npu.planning.parallel.search import Search, plan_on_one
        from tilescout.backends.npu.planning.parallel.split import Goal
        from tilescout.backends.npu.planning.pricing import Pricer

        goal, network = Goal.read(options.objective, options.split), read_network(model, shapes, options.state)
        pricer = Pricer(FloatFormat.of(network, target.chip, options.dtype), store)
        if target.chips == 1:
            return plan_facts(*plan_on_one(network, pricer, goal))
        return parallel_facts(Search(network, pricer, target, goal).run(), goal.objective)

    def link(self, routines: Mapping[str, Routine], target: Npu) -> Any:
        """The steps side by side. The model times each alone, and the host joins them only to run them."""
        import tvm

        functions = {
            f"{name}_{number}" if number else name: step.module[step.entry]
            for name, routine in routines.items()
            for number, step in enumerate(routine.steps)
        }
        return tvm.IRModule({name: each.with_attr("global_symbol", name) for name, each in functions.items()})
