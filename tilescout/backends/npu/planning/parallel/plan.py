"""A model's plan for several chips: a one-chip plan for each stage, which all the stage's chips follow."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from tilescout.backends.npu.planning.energy import static_joules
from tilescout.backends.npu.planning.network import Layer
from tilescout.backends.npu.planning.parallel.parts import Part
from tilescout.backends.npu.planning.parallel.pipeline import latency
from tilescout.backends.npu.planning.parallel.split import Split
from tilescout.backends.npu.planning.plan import Plan
from tilescout.backends.npu.target import Npu


@dataclass(frozen=True)
class ParallelPlan:
    box: Npu
    split: Split
    part: Part
    # For one microbatch: each stage's plan, its plan with every layer alone, and its send to the next stage.
    stages: list[Plan]
    alone: list[Plan]
    sends: list[float]

    @property
    def seconds(self) -> float:
        return self.latency(self.stages, self.sends)

    def latency(self, stages: list[Plan], sends: list[float]) -> float:
        count = self.split.microbatches
        return max(latency([stage.seconds for stage in stages], sends, count), count * self._host_seconds)

    @cached_property
    def _host_seconds(self) -> float:
        """For a microbatch. The stages share one host."""
        return sum(stage.breakdown["host"] for stage in self.stages)

    @property
    def interval_seconds(self) -> float:
        """Between inferences in a stream, which keeps every stage and copy busy."""
        slowest = max(*(stage.interval_seconds for stage in self.stages), *self.sends, self._host_seconds)
        return self.split.microbatches * slowest / self.split.copies

    @property
    def reasons(self) -> dict[Layer, str]:
        return {layer: reason for stage in self.stages for layer, reason in stage.reasons.items()}

    @property
    def exposed_send_seconds(self) -> float:
        """What the inference would gain if stages handed over at once."""
        return self.seconds - self.latency(self.stages, [0.0])

    @property
    def breakdown(self) -> dict[str, float]:
        """The mean over the stages, in parts that add up to `seconds`."""
        parts: Counter[str] = Counter()
        for stage in self.stages:
            parts.update(
                {name: each * self.split.microbatches / len(self.stages) for name, each in stage.breakdown.items()}
            )
        parts.update({"communication": self.exposed_send_seconds})
        return dict(parts) | {"bubbles": max(0.0, self.seconds - sum(parts.values())) if len(self.stages) > 1 else 0.0}

    @cached_property
    def memory(self) -> list[dict[str, int]]:
        """Of a chip of each stage, which keeps the state of all its microbatches."""
        found = ({"state": 0} | stage.memory for stage in self.stages)
        return [each | {"state": each["state"] * self.split.microbatches} for each in found]

    @property
    def joules(self) -> dict[str, float]:
        """Of one inference. Every chip leaks, the copies take turns, and the links are not counted."""
        runs, spent = self.split.data * self.split.tensor * self.split.microbatches, Counter[str]()
        for stage in self.stages:
            spent.update({name: runs * each for name, each in stage.joules.items()})
        return dict(spent) | {"static": self.box.chips * static_joules(self.box, self.seconds) / self.split.copies}
