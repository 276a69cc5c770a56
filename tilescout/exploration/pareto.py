"""The result of `sweep_targets`: time against energy and area, and the chips that no other beats."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tilescout.errors import Error, suggest
from tilescout.report import units
from tilescout.report.display import Block, Displayable, Paragraph, Picture, Table, optional
from tilescout.report.plots import COLOURS, GREY, Chart, literal, time_unit

Point = dict[str, Any]
_COSTS = ("seconds", "energy_joules", "area_mm2")
FIGURES = (*_COSTS, "limit")
# For each cost that time is drawn against: its axis, and what to multiply it by.
_AGAINST = {
    "area": ("area_mm2", "area (mm², unvalidated)", 1),
    "energy": ("energy_joules", "energy (mJ, unvalidated)", 1e3),
}
_MOST_ROWS, _MOST_LABELS = 20, 5


@dataclass(frozen=True, repr=False)
class TargetSweep(Displayable):
    workload: str
    target: str
    # The swept keys and their values.
    axes: dict[str, list[Any]]
    # One for each combination, with the last key changing fastest. One that failed has a `reason` and no figures.
    points: list[Point]

    @classmethod
    def of(cls, workload: str, target: str, axes: dict[str, list[Any]], points: list[Point]) -> Self:
        front = set(map(id, _front(points, _COSTS)))
        marked = [each | {"pareto": id(each) in front, "unvalidated": "energy, area"} for each in points]
        return cls(workload, target, axes, marked)

    @property
    def pareto(self) -> list[Point]:
        """The points that no other beats in time, energy or area without losing in another, fastest first."""
        return sorted((each for each in self.points if each["pareto"]), key=lambda each: each["seconds"])

    def to_json(self) -> dict[str, Any]:
        return {"workload": self.workload, "target": self.target, "modelled": True, "points": self.points}

    def to_pandas(self) -> Any:
        return optional("pandas", "A DataFrame").DataFrame(self.points).astype(dict.fromkeys(_COSTS, float))

    def plot(self, against: str = "area") -> Chart:
        """Time against "area" or "energy", with the front of those two."""
        if against not in _AGAINST:
            raise Error(f"Time cannot be drawn against {str(against)[:40]}. {suggest(against, _AGAINST)}")
        if not (working := [each for each in self.points if not each["reason"]]):
            raise Error(f"No point worked, so there is nothing to plot. The first reason: {self.points[0]['reason']}")
        (cost, label, factor), (scale, unit) = _AGAINST[against], time_unit(each["seconds"] for each in working)
        front = sorted(_front(working, ("seconds", cost)), key=lambda each: each[cost])
        chart = Chart(f"{self.workload} on {self.target}", label, f"modelled time ({unit})", height=4.2)

        def places(points: list[Point]) -> np.ndarray:
            return np.array([(each[cost] * factor, each["seconds"] * scale) for each in points])

        chart.axes.plot(*places(working).T, ".", color=GREY, label="a chip")
        chart.axes.plot(*places(front).T, "o-", drawstyle="steps-post", color=COLOURS[0], label="the Pareto front")
        varied = [name for name, values in self.axes.items() if len(values) > 1]
        labelled = front[:: -(-len(front) // _MOST_LABELS)]
        for point, place in zip(labelled, places(labelled), strict=True):
            text = literal(", ".join(_spell(name, point[name]) for name in varied))
            # No chip lies below the front and to its left.
            chart.axes.annotate(text, place, (-4, -4), textcoords="offset points", ha="right", va="top", fontsize=8)
        lowest, highest = chart.axes.get_xlim()
        chart.axes.set_xlim(left=lowest - 0.25 * (highest - lowest))
        chart.axes.set_ylim(bottom=0)
        chart.axes.legend(title=literal(", ".join(varied)), title_fontsize=9, fontsize=9, frameon=False)
        return chart

    def _blocks(self) -> Iterator[Block]:
        front, failed = self.pareto, [each for each in self.points if each["reason"]]
        counts = f"{len(self.points)} chips, {len(front)} on the Pareto front of time, energy and area"
        yield Paragraph(f"{self.workload} on {self.target}: {counts}", strong=True)
        if front:
            rows = [
                (
                    *(_spell(name, each[name]) for name in self.axes),
                    units.duration(each["seconds"]),
                    units.energy(each["energy_joules"]),
                    f"{each['area_mm2']:,.1f} mm2",
                    each["limit"],
                )
                for each in front[:_MOST_ROWS]
            ]
            yield Table((*self.axes, "modelled time", "energy (unvalidated)", "area (unvalidated)", "limit"), rows)
            yield Picture("Pareto front", self.plot)
        if failed:
            reasons = [(*(each[name] for name in self.axes), each["reason"]) for each in failed[:_MOST_ROWS]]
            yield Table((*self.axes, "why it has no time"), reasons)
        if max(len(front), len(failed)) > _MOST_ROWS:
            yield Paragraph(f"A table stops after {_MOST_ROWS} rows. to_pandas() has every point.")


def _front(points: list[Point], costs: Sequence[str]) -> list[Point]:
    working = [each for each in points if not each["reason"]]
    table = np.array([[each[name] for name in costs] for each in working])
    beaten = (((table <= row).all(axis=1) & (table < row).any(axis=1)).any() for row in table)
    return [each for each, lost in zip(working, beaten, strict=True) if not lost]


def _spell(name: str, value: Any) -> str:
    return units.size(value) if name.endswith("bytes") else str(value)
