"""The backend for NVIDIA GPUs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar

from tilescout.backends.backend import Backend, Compiler, Peer

if TYPE_CHECKING:
    from tilescout.backends.cuda.target import Cuda
    from tilescout.deploy.artifact import Artifact
    from tilescout.family import Family, Program
    from tilescout.ir.builder import Condition
    from tilescout.ir.operand import Operand
    from tilescout.ir.routine import Routine
    from tilescout.logs.record import Record
    from tilescout.measure.runner import Runner
    from tilescout.ops import Workload
    from tilescout.search.build import Choice


class CudaBackend(Backend["Cuda"]):
    needs_gpu = has_profiler = True
    # A kernel takes a hundred times longer to build than to time.
    most_builders = 32
    # Knobs decide how blocks fill the GPU. At another size they hardly beat the default, and may be far slower.
    knobs_carry_over = False
    # Time rises in steps, as tiles fill a wave, so a band is narrow wherever one or two waves hold all the tiles.
    band_tops = (1, 4, 8, 16, 32, 64, 96, *(top << shift for top in (128, 160, 192) for shift in range(9)))
    peers: ClassVar[Mapping[str, Peer]] = {
        name: Peer(f"tilescout.peers.torch_cuda:{name}", ("torch",))
        for name in ("cublas", "cublas_fused", "cudnn", "cudnn_fused", "aten", "flash_attention", "efficient_attention")
    } | {
        "tinygemm": Peer("tilescout.peers.torch_cuda:tinygemm", ("torch",), decodes_weights=True),
        "triton": Peer("tilescout.peers.triton_cuda:prepare", ("torch", "triton")),
    }

    def names(self) -> list[str]:
        from tilescout.backends.cuda.target import names

        return names()

    def resolve(self, variant: str, threads: int | None) -> Cuda:
        from tilescout.backends.cuda.target import resolve

        return resolve(variant, threads)

    def name_for(self, tvm_target: Any) -> str | None:
        from tilescout.backends.cuda.target import name_for

        return name_for(tvm_target) if tvm_target.kind.name == "cuda" else None

    def load_families(self) -> None:
        import tilescout.schedules.cuda  # noqa: F401

    def compiler(self) -> Compiler[Cuda]:
        from tilescout.backends.cuda.compiler import compile_program

        return compile_program

    def runner_class(self) -> type[Runner]:
        from tilescout.backends.cuda.runner import CudaRunner

        return CudaRunner

    def exclusive(self) -> AbstractContextManager[None]:
        from tilescout.backends.cuda import lock

        return lock.exclusive()

    def explain(self, choice: Choice, records: Sequence[Record], profile: bool) -> dict[str, Any]:
        from tilescout.backends.cuda.explanation import details

        return details(choice, profile)

    def merge(self, modules: Mapping[str, Any]) -> Any:
        from tilescout.schedules.cuda.common.writer import merge

        return merge(modules)

    def join_bands(self, work: Workload, bands: Sequence[tuple[Condition, Any]]) -> Any:
        from tilescout.schedules.cuda.common.writer import join_bands

        return join_bands(bands)

    def preparation(self, module: Any) -> Any:
        from tilescout.backends.cuda.linking import preparation

        return preparation(module)

    def objects(self, choices: Mapping[str, Choice], target: Cuda) -> list[bytes]:
        from tilescout.backends.cuda.objects import objects

        return objects({name: each.artifact for name, each in choices.items()})

    def standalone(self, program: Program, work: Workload, target: Cuda) -> Any:
        from tilescout.backends.cuda.linking import is_written
        from tilescout.backends.cuda.standalone import standalone

        return standalone(self.compiler()(program, work, target)) if is_written(program.module) else program.module

    def shared_library(self, artifact: Artifact) -> bytes:
        from tilescout.backends.cpu.toolchain import compile_c
        from tilescout.backends.cuda.objects import launcher_source

        return compile_c(launcher_source({"main": artifact}), artifact.architecture, "-shared")

    def schedule_function(self, function: Any, target: Cuda) -> Any:
        from tilescout.schedules.cuda.fallback import schedule_function

        return schedule_function(function, target)

    def fallback_family(self) -> Family[Any, Any]:
        from tilescout.schedules.cuda.fallback import Dlight

        return Dlight()

    def link(self, routines: Mapping[str, Routine], target: Cuda) -> Any:
        from tilescout.backends.cuda.linking import link

        return link(routines, target)

    def laid_out(self, module: Any, work: Workload) -> dict[str, Operand]:
        from tilescout.backends.cuda.linking import laid_out

        return laid_out(module)
