"""An NPU's way to compile and measure: time comes from the model, and the host runs the program to check it."""

import functools
import math
import tempfile
from pathlib import Path

import cloudpickle

from tilescout.backends.cpu import target as cpu
from tilescout.backends.npu.target import Npu
from tilescout.deploy.artifact import Artifact
from tilescout.errors import BuildError
from tilescout.measure import rig
from tilescout.measure.rig import Leader, Measurement, Verdict
from tilescout.ops import Workload
from tilescout.ops.fields import MOST_ELEMENTS
from tilescout.space import Program

# What the host runs whole in about a second: multiply-adds in the unit, padding included, and bytes of operands.
_MOST_PRODUCTS = 2**31
_MOST_BYTES = 64 << 20
_READ = "the unit's calls match its meaning, and the buffers fit"


class Modelled(Artifact):
    """Most candidates are only timed, so the library is compiled when something first asks for it."""

    module_json: str
    # The family's name, and the family with its knobs as a pickle, if they can be applied to a smaller workload.
    origin: tuple[str, bytes] | None

    @functools.cached_property
    def library(self) -> bytes:
        return _compile(self.module_json)


def compile_program(program: Program, work: Workload, target: Npu) -> Artifact:
    # Imported here because the worker that measures needs this module, and often does not need the compiler.
    import tvm

    from tilescout.backends.cpu.toolchain import prepared_operands
    from tilescout.backends.npu.model.timing import time_program
    from tilescout.schedules.npu.family import NpuProgram

    host = cpu.resolve("", 1).instructions
    details = program.details | time_program(program.module, work, target)
    prepared = prepared_operands(program.module, work)
    artifact = Modelled(b"", work.inputs, work.output, prepared, "cpu", host.architecture, host.features, 1, details)
    own = isinstance(program, NpuProgram) and (program.family.name, cloudpickle.dumps((program.family, program.knobs)))
    del vars(artifact)["library"]
    vars(artifact).update(module_json=tvm.ir.save_json(program.module), origin=own or None)
    return artifact


class Rig(rig.Rig):
    target: Npu

    def __init__(self, work: Workload, target: Npu) -> None:
        super().__init__(work, target)
        self._best: dict[str, float] = {}

    @classmethod
    def memory_needed(cls, work: Workload) -> int:
        return super().memory_needed(work) if _small(work) else 0

    def warm_up(self) -> None:
        if _small(self.work):
            super().warm_up()

    def check(self, artifact: Artifact, error_growth: float = 1.0, earlier: str | None = None) -> Verdict:
        """Run the program whole, or if it is large, the same knobs on a smaller workload."""
        assert isinstance(artifact, Modelled)
        self._loaded.clear()
        useful = 1 - artifact.details["padding_waste"]
        if _small(self.work) and self.work.flops / 2 <= _MOST_PRODUCTS * useful:
            return super().check(artifact, error_growth, earlier)
        if artifact.origin is None:
            return Verdict(f"not run, being too large for the host: {_READ}")
        family, knobs = cloudpickle.loads(artifact.origin[1])
        sample = family.sample(self.work, self.target, knobs)
        smaller = compile_program(family.schedule(sample, self.target, knobs), sample, self.target)
        verdict = rig.Rig(sample, self.target).check(smaller, error_growth)
        checked = f"too large to run whole, so the same knobs ran on {sample}: {verdict.checked}"
        return Verdict(checked, verdict.error, verdict.problem)

    def measure(self, artifact: Artifact, error_growth: float = 1.0, leader: Leader | None = None) -> Measurement:
        """A built-in family's candidate is run only if it is the family's best so far. A user's own always is."""
        assert isinstance(artifact, Modelled)
        seconds, family = artifact.details["seconds"], artifact.origin and artifact.origin[0]
        if family and seconds >= self._best.get(family, math.inf):
            return Measurement(Verdict(f"not run, being no faster than one that was: {_READ}"), (seconds,), seconds)
        verdict = self.check(artifact, error_growth)
        if verdict.problem:
            return Measurement(verdict)
        if family:
            self._best[family] = seconds
        return Measurement(verdict, (seconds,), seconds)


def _small(work: Workload) -> bool:
    return work.flops / 2 <= _MOST_PRODUCTS and work.bytes <= _MOST_BYTES


def _compile(module_json: str) -> bytes:
    """The host runs the tensorized program itself: its loops and copies through LLVM, its unit through a C model."""
    import tvm

    from tilescout.backends.cpu import toolchain
    from tilescout.backends.npu.model.statements import unit_source

    module, host = tvm.ir.load_json(module_json), cpu.resolve("", 1)
    for buffer in getattr(getattr(module["main"].body, "block", None), "alloc_buffers", ()):
        if buffer.ty.storage_scope == "global" and (size := math.prod(map(int, buffer.ty.shape))) > MOST_ELEMENTS:
            raise BuildError(
                f"The host cannot run this schedule: its buffer {buffer.name} has {size:,} elements, and the limit is "
                f"{MOST_ELEMENTS:,}. `explain` and `tune` can still time it. To run it, split the workload."
            )
    # That pass lets buffers of different types share an allocation, and the unit's pointers then fail to lower.
    with tvm.transform.PassContext(config={"tirx.disable_storage_rewrite": True}):
        built = toolchain.build_for_cpu(module, host.tvm_target())
    with tempfile.TemporaryDirectory(prefix="tilescout-") as folder:
        unit = Path(folder, "unit.c")
        unit.write_text(unit_source(module["main"]))
        return toolchain.link(built, host.instructions.architecture, [unit])
