"""One or two knobs against time, as a line or a heat map."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescout.errors import Error
from tilescout.logs.record import Record
from tilescout.report import units
from tilescout.report.display import Block, Displayable, Paragraph, Picture, Table
from tilescout.report.frames import to_frame
from tilescout.report.history import FAILURE_HEADINGS, failures
from tilescout.report.plots import Chart, literal, style, time_unit

_MOST_LABELLED_CELLS = 150


@dataclass(frozen=True, repr=False)
class Sweep(Displayable):
    workload: str
    family: str
    # The swept knobs and their values.
    axes: dict[str, list[Any]]
    # One for each point, with the last knob changing fastest. None where the family refuses the combination.
    records: list[Record | None]

    @property
    def best(self) -> Record | None:
        working = (record for record in self.records if record and record.ok)
        return min(working, key=lambda record: record.seconds or 0.0, default=None)

    @property
    def seconds(self) -> np.ndarray:
        """An axis for each knob, with NaN where there is no time."""
        times = [record.seconds if record and record.ok else np.nan for record in self.records]
        return np.array(times, float).reshape([len(values) for values in self.axes.values()])

    def to_pandas(self) -> Any:
        return to_frame(filter(None, self.records))

    def plot(self) -> Chart:
        if not (best := self.best):
            cause = next(filter(None, self.records)).cause
            raise Error(f"No point of this sweep worked, so there is nothing to plot. The first cause: {cause}")
        scale, unit = time_unit([best.seconds or 1.0])
        label = f"{'modelled time' if best.modelled else 'time'} ({unit})"
        return (self._line if len(self.axes) == 1 else self._heat_map)(self.seconds * scale, label)

    def _line(self, times: np.ndarray, label: str) -> Chart:
        [(name, values)] = self.axes.items()
        chart = Chart(f"{self.family}: {self.workload}", name, label, height=3)
        chart.axes.plot(range(len(values)), times, ls="" if isinstance(values[0], str) else "-", **style(0))
        chart.axes.set_xticks(range(len(values)), [literal(value, 16) for value in values])
        chart.axes.set(xlim=(-0.4, len(values) - 0.6), ylim=(0, 1.1 * np.nanmax(times)))
        return chart

    def _heat_map(self, times: np.ndarray, label: str) -> Chart:
        from matplotlib import colors, ticker

        (down, rows), (across, columns) = self.axes.items()
        chart = Chart(f"{self.family}: {self.workload}", across, down, height=min(8, max(2.8, 1.3 + 0.36 * len(rows))))
        # A few slow points would otherwise give all the fast ones one colour.
        scale = colors.LogNorm(np.nanmin(times), max(np.nanmax(times), 1.2 * np.nanmin(times)))
        image = chart.axes.imshow(times, cmap="viridis_r", norm=scale, aspect="auto")
        ticks = np.geomspace(scale.vmin, scale.vmax, 5)
        bar = chart.figure.colorbar(image, label=label, ticks=ticks, format=lambda value, _: _figure(value))
        bar.ax.yaxis.set_minor_locator(ticker.NullLocator())
        chart.axes.set_xticks(range(len(columns)), [literal(value, 16) for value in columns])
        chart.axes.set_yticks(range(len(rows)), [literal(value, 16) for value in rows])
        chart.axes.grid(False)
        cells = zip(np.ndenumerate(times), self.records, strict=True) if times.size <= _MOST_LABELLED_CELLS else ()
        for ((row, column), time), record in cells:
            text = _figure(time) if record and record.ok else _cell(record)
            colour = "white" if record and record.ok and scale(time) > 0.45 else "black"
            weight = "bold" if record is self.best else "normal"
            chart.axes.text(column, row, text, ha="center", va="center", color=colour, weight=weight, fontsize=8)
        return chart

    def _blocks(self) -> Iterator[Block]:
        (first, values), *second = self.axes.items()
        best = self.best
        if best:
            knobs = ", ".join(f"{name}={best.knobs[name]}" for name in self.axes)
            time = units.duration(best.seconds) + " (modelled)" * best.modelled
            yield Paragraph(f"The fastest of {self.family} is {knobs}: {time}")
        cells = map(_cell, self.records)
        columns = [f"{name}={value}" for name, each in second for value in each] or ["time"]
        yield Table((first, *columns), [(value, *itertools.islice(cells, len(columns))) for value in values])
        if failed := failures(filter(None, self.records)):
            yield Table(FAILURE_HEADINGS, failed)
        if best:
            yield Picture("Sweep", self.plot)


def _cell(record: Record | None) -> str:
    return "refused" if record is None else units.duration(record.seconds) if record.ok else "failed"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
