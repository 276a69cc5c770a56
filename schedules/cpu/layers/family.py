"""What these families share."""

from abc import abstractmethod

from tilescout.backends.cpu.target import Cpu
from tilescout.family import Family, Knobs, Program, Ranges, WorkloadT
from tilescout.schedules.cpu.writer import Array, Writer, module


class CpuLayer(Family[WorkloadT, Cpu]):
    target = "cpu"
    takes_ranges = True

    def knobs(self, work: WorkloadT, target: Cpu) -> Ranges:
        return {}

    def priority(self, work: WorkloadT, target: Cpu) -> float:
        return 1

    def schedule(self, work: WorkloadT, target: Cpu, knobs: Knobs) -> Program:
        writer = Writer()
        self.write(writer, work, target, {each.name: writer.parameter(each) for each in (*work.inputs, work.output)})
        return Program(module(main=writer), {"scratch_bytes": writer.scratch_bytes})

    @abstractmethod
    def write(self, writer: Writer, work: WorkloadT, target: Cpu, arrays: dict[str, Array]) -> None: ...
