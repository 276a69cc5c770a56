"""The result of `compare`, and the rule for a tie."""

import dataclasses
import difflib
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilescout.errors import Error, suggest
from tilescout.family import Knobs
from tilescout.measure import timing
from tilescout.ops import Workload
from tilescout.report import units
from tilescout.report.display import Block, Displayable, Listing, Paragraph, Picture, Table, optional
from tilescout.report.plots import COLOURS, Chart, bars, time_unit

if TYPE_CHECKING:
    from tilescout.backends.npu.planning.evaluation import Problem

# One kernel loaded twice differs by this much, from where its arrays happen to lie.
_LEAST_DIFFERENCE = 0.03
_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Contender:
    seconds: float
    # The interquartile range of the rounds, as a share of their median.
    spread: float
    # Its time over the fastest contender's, round by round.
    ratio: float
    # Whether it is the fastest, or within the noise of the fastest.
    tied: bool
    samples: list[float]
    # A library has none of these.
    family: str | None = None
    knobs: Knobs | None = None
    scratch_bytes: int | None = None


@dataclass(frozen=True, repr=False)
class Comparison(Displayable):
    # Between NPUs, it may be a job or a model.
    workload: "Workload | Problem"
    modelled: bool
    # In the order given.
    contenders: dict[str, Contender]
    # Why each other library is left out.
    absent: dict[str, str]
    _loops: dict[str, str]

    @property
    def fastest(self) -> str:
        return min(self.contenders, key=lambda name: self.contenders[name].ratio)

    def judge(self, first: str, second: str) -> str:
        """A sentence that says which of two contenders is faster, or that they tie."""
        one, other = self._named(first).samples, self._named(second).samples
        if is_tie(one, other, self.modelled):
            return f"{first} and {second} tie."
        if (ratio := timing.paired_ratio(one, other)) < 1:
            return f"{first} is {_times(1 / ratio)} as fast as {second}."
        return f"{second} is {_times(ratio)} as fast as {first}."

    def diff(self, first: str, second: str) -> str:
        """How two schedules' loops differ."""
        for name in (first, second):
            if self._named(name).family is None:
                raise Error(f"{name} is a library or a whole model, whose loops cannot be seen.")
        before, after = (self._loops[name].splitlines() for name in (first, second))
        return "\n".join(difflib.unified_diff(before, after, first, second, n=6, lineterm=""))

    def to_json(self) -> dict[str, Any]:
        contenders = {name: dataclasses.asdict(each) for name, each in self.contenders.items()}
        about = {"workload": str(self.workload), "modelled": self.modelled, "fastest": self.fastest}
        return about | {"contenders": contenders, "absent": self.absent}

    def to_pandas(self) -> Any:
        frame = optional("pandas", "A DataFrame").DataFrame.from_dict(self.to_json()["contenders"], orient="index")
        return frame.drop(columns="samples")

    def plot(self) -> Chart:
        each = self.contenders.values()
        scale, unit = time_unit(one.seconds for one in each)
        label = f"modelled time ({unit})" if self.modelled else f"median time ({unit}), with the interquartile range"
        texts = [f"{units.duration(one.seconds)}, {self._standing(name)}" for name, one in self.contenders.items()]
        colours = [COLOURS[one.family is None] for one in each]
        quartiles = [np.quantile(one.samples, [0.25, 0.5, 0.75]) for one in each]
        errors = None if self.modelled else scale * np.diff(np.array(quartiles)).T
        return bars(
            str(self.workload),
            label,
            list(self.contenders),
            [one.seconds * scale for one in each],
            texts,
            colours,
            errors,
        )

    def _named(self, name: str) -> Contender:
        if name not in self.contenders:
            raise Error(f"There is no contender {name}. {suggest(name, self.contenders)}")
        return self.contenders[name]

    def _standing(self, name: str) -> str:
        each, ties = self.contenders[name], sum(one.tied for one in self.contenders.values())
        return f"{_times(each.ratio)} the time" if not each.tied else "tie" if ties > 1 else "fastest"

    def _blocks(self) -> Iterator[Block]:
        ranked = sorted(self.contenders, key=lambda name: self.contenders[name].ratio)
        if len(ranked) > 1:
            yield Paragraph(self.judge(*ranked[:2]), strong=True)
        rows = [
            (
                name,
                units.duration(each.seconds),
                "-" if self.modelled else f"+-{each.spread / 2:.0%}",
                units.rate(self.workload.flops, each.seconds),
                self._standing(name),
                units.size(each.scratch_bytes),
            )
            for name, each in self.contenders.items()
        ]
        time = "modelled time" if self.modelled else "time"
        yield Table(("contender", time, "spread", "speed", "against the fastest", "scratch"), rows)
        yield from (Paragraph(f"{name} is left out: {reason}") for name, reason in self.absent.items())
        knobs = {name: each.knobs for name, each in self.contenders.items() if each.knobs}
        every = dict.fromkeys(knob for each in knobs.values() for knob in each)
        values = [(knob, *(each.get(knob, "-") for each in knobs.values())) for knob in every]
        if differing := [row for row in values if len(set(row[1:])) > 1]:
            yield Table(("knobs that differ", *knobs), differing)
        yield Picture("Comparison", self.plot)
        schedules = [name for name in ranked if name in self._loops]
        if len(schedules) > 1 and (difference := self.diff(schedules[1], schedules[0])):
            yield Listing("Loops of the two fastest schedules (operations as count x lanes)", difference, diff=True)


def _times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"


def is_tie(first: Sequence[float], second: Sequence[float], exact: bool = False) -> bool:
    """Whether the sign test's interval for the median ratio holds 1, or the median is too near 1 to mean anything."""
    ratios = sorted(one / other for one, other in zip(first, second, strict=True))
    if exact:
        return math.isclose(ratios[0], 1)
    count, dropped = len(ratios), 0
    while 2 * sum(math.comb(count, each) for each in range(dropped + 2)) / 2**count <= 1 - _CONFIDENCE:
        dropped += 1
    small = abs(math.log(statistics.median(ratios))) <= math.log1p(_LEAST_DIFFERENCE)
    return small or ratios[dropped] <= 1 <= ratios[-1 - dropped]
