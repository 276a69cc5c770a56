"""The backend for NPUs that are given by a description. Times are modelled, and the host checks the values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilescout.backends.backend import Backend, Compiler

if TYPE_CHECKING:
    from tilescout.backends.npu.target import Npu
    from tilescout.graph.tensor import Graph
    from tilescout.ir.routine import Routine
    from tilescout.logs.record import Record
    from tilescout.measure.runner import Runner
    from tilescout.search.build import Choice


class NpuBackend(Backend["Npu"]):
    host = "cpu"
    has_block_floats = True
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

    def layer_details(self, choice: Choice) -> dict[str, Any]:
        from tilescout.backends.npu.estimate import placement

        return {"modelled": placement(choice)}

    def explain_model(self, graph: Graph, layers: list[dict[str, Any]], target: Npu) -> dict[str, Any]:
        from tilescout.backends.npu.explanation.model import split

        return split(graph, layers, target)

    def link(self, routines: Mapping[str, Routine], target: Npu) -> Any:
        """The steps side by side. The model times each alone, and the host joins them only to run them."""
        import tvm

        functions = {
            f"{name}_{number}" if number else name: step.module[step.entry]
            for name, routine in routines.items()
            for number, step in enumerate(routine.steps)
        }
        return tvm.IRModule({name: each.with_attr("global_symbol", name) for name, each in functions.items()})
