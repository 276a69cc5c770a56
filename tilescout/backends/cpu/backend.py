"""The backend for x86 and Arm CPUs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tilescout.backends.backend import Backend, Compiler, Peer

if TYPE_CHECKING:
    from tilescout.backends.cpu.target import Cpu
    from tilescout.family import Family, Program
    from tilescout.ir.builder import Condition
    from tilescout.ir.routine import Routine
    from tilescout.logs.record import Record
    from tilescout.measure.runner import Runner
    from tilescout.measure.timing import Call
    from tilescout.ops import Workload
    from tilescout.search.build import Choice


class CpuBackend(Backend["Cpu"]):
    uses_host_cpu = True
    links_bundles = True
    # A CPU's kernel cuts its rows evenly at any size, so bands are narrow only where the register tile changes.
    band_tops = (1, 2, 4, 8, 32, 128, 1024)
    peers: ClassVar[Mapping[str, Peer]] = {
        "numpy": Peer("tilescout.peers.numpy_cpu:prepare"),
        "torch": Peer("tilescout.peers.torch_cpu:prepare", ("torch",)),
        "onnxruntime": Peer("tilescout.peers.onnxruntime_cpu:prepare", ("onnx", "onnxruntime"), decodes_weights=True),
        "openvino": Peer("tilescout.peers.openvino_cpu:prepare", ("onnx", "openvino"), decodes_weights=True),
    }

    def names(self) -> list[str]:
        from tilescout.backends.cpu.target import names

        return names()

    def resolve(self, variant: str, threads: int | None) -> Cpu:
        from tilescout.backends.cpu import board, target

        return (board if "@" in variant else target).resolve(variant, threads)

    def name_for(self, tvm_target: Any) -> str | None:
        from tilescout.backends.cpu.target import name_for

        return name_for(tvm_target) if tvm_target.kind.name == "llvm" else None

    def load_families(self) -> None:
        import tilescout.schedules.cpu  # noqa: F401

    def compiler(self) -> Compiler[Cpu]:
        from tilescout.backends.cpu.compiler import compile_program

        return compile_program

    def largest_weight(self, target: Cpu) -> int:
        from tilescout.intrinsics.cpu.multiply_add import integer_unit
        from tilescout.ops.contraction import NARROW_WEIGHTS

        gains = integer_unit(target, narrow_weights=True) != integer_unit(target)
        return int(NARROW_WEIGHTS.highest) if gains else super().largest_weight(target)

    def runner_class(self) -> type[Runner]:
        from tilescout.backends.cpu.runner import CpuRunner

        return CpuRunner

    def explain(self, choice: Choice, records: Sequence[Record], profile: bool) -> dict[str, Any]:
        from tilescout.backends.cpu.explanation.kernel import details

        return details(choice, records)

    def limit_probes(self, work: Workload, target: Cpu) -> dict[str, tuple[Call, float]]:
        from tilescout.backends.cpu import limits

        arithmetic = limits.arithmetic_probe(target, limits.unit_of(work, target))
        bandwidth = limits.bandwidth_probe(target, work.bytes)
        return {
            "arithmetic": (arithmetic.call, work.flops / arithmetic.amount),
            "bandwidth": (bandwidth.call, work.bytes / bandwidth.amount),
        }

    def join_bands(self, work: Workload, bands: Sequence[tuple[Condition, Any]]) -> Any:
        from tilescout.backends.cpu.linking import join_bands

        return join_bands(work, bands)

    def objects(self, choices: Mapping[str, Choice], target: Cpu) -> list[bytes]:
        from tilescout.backends.cpu.objects import objects

        return objects({name: (each.space.work, each.program) for name, each in choices.items()}, target)

    def standalone(self, program: Program, work: Workload, target: Cpu) -> Any:
        from tilescout.backends.cpu.standalone import guarded

        return guarded(program.module)

    def schedule_function(self, function: Any, target: Cpu) -> Any:
        from tilescout.schedules.cpu.fallback import schedule_function

        return schedule_function(function, target)

    def fallback_family(self) -> Family[Any, Any]:
        from tilescout.schedules.stock import Stock

        return Stock()

    def link(self, routines: Mapping[str, Routine], target: Cpu) -> Any:
        from tilescout.backends.cpu.linking import link

        return link(routines, target)
