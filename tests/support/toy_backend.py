"""A whole backend: a scalar core that the host simulates, and that takes a cycle for each step of a loop.

Workers import this module when they unpickle its target, which registers it there too.
"""

from dataclasses import dataclass

from tilescout.backends import BACKENDS, resolve
from tilescout.backends.backend import Backend
from tilescout.backends.cpu.runner import CpuRunner
from tilescout.backends.target import Target
from tilescout.family import Family, Program, register
from tilescout.measure.runner import Measurement

HERTZ = 1e6


@dataclass(frozen=True)
class Toy(Target):
    kind, modelled, runnable = "toy", True, True

    name: str = "toy"
    threads: int = 1

    @property
    def identity(self):
        return {"kind": self.kind, "device": "a toy", "features": [], "threads": self.threads}

    def tvm_target(self):
        return resolve("cpu", 1).tvm_target()

    def describe(self):
        return {"hertz": HERTZ}


class Unrolled(Family):
    name, op, target = "unrolled", "matmul", "toy"

    def knobs(self, work, target):
        return {"unroll": [1, 2, 4]}

    def schedule(self, work, target, knobs):
        import tvm

        schedule = tvm.s_tir.Schedule(work.definition())
        schedule.unroll(schedule.split(schedule.get_loops("matmul")[-1], [None, knobs["unroll"]])[1])
        return Program(schedule.mod, {"cycles": work.m * work.n * work.k // knobs["unroll"]})


class ToyRunner(CpuRunner):
    def measure(self, artifact, error_growth=1.0, leader=None):
        seconds = artifact.details["cycles"] / HERTZ
        return Measurement(self.check(artifact, error_growth), (seconds,), seconds)


class ToyBackend(Backend):
    host = "cpu"

    def names(self):
        return ["toy"]

    def resolve(self, variant, threads):
        return Toy()

    def load_families(self):
        register(Unrolled)

    def compiler(self):
        return lambda program, work, target: BACKENDS["cpu"].compiler()(program, work, resolve("cpu", 1))

    def runner_class(self):
        return ToyRunner

    def explain(self, choice, records, profile):
        cycles = choice.artifact.details["cycles"]
        verdict = {"limit": "compute", "sentence": f"It takes {cycles} cycles."}
        return {"seconds": cycles / HERTZ, "verdict": verdict, "trials": len(records)}


BACKENDS["toy"] = ToyBackend()
