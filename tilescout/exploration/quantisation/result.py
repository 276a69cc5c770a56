"""What `quantize` found, as tables and a picture."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilescout.errors import Error, suggest
from tilescout.report import units
from tilescout.report.display import Block, Displayable, Paragraph, Picture, Table, optional
from tilescout.report.plots import COLOURS, GREY, Chart, bars, time_unit

_MOST_BARS = 15


@dataclass(frozen=True)
class LayerChoice:
    name: str
    op: str
    # "int8" or "float32".
    dtype: str
    # Of the model's outputs, when this layer alone is quantised.
    sqnr: float
    float_seconds: float
    int8_seconds: float
    # Why it stays in float: "accuracy" or "speed".
    reason: str | None


@dataclass(frozen=True)
class Trial:
    """A model whose SQNR was measured. Its time is estimated from those of its layers."""

    float_layers: int
    sqnr: float
    seconds: float
    chosen: bool


@dataclass(frozen=True, repr=False)
class Quantisation(Displayable):
    model: str
    path: str
    target: str
    activations: str
    largest_weight: int
    calibrator: str
    calibration_samples: int
    set_aside_samples: int
    min_sqnr: float
    sqnr: float
    seconds: float
    float_seconds: float
    modelled: bool
    # The most sensitive first.
    layers: list[LayerChoice]
    trials: list[Trial]
    # The time and the SQNR to expect with no layer in float, then one, and so on.
    forecast: list[tuple[float, float]]

    @property
    def float_layers(self) -> list[str]:
        return [each.name for each in self.layers if each.reason]

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"float_layers": self.float_layers}

    def to_pandas(self, which: str = "layers") -> Any:
        """A row for each of the "layers", or of the "trials"."""
        if which not in (tables := ("layers", "trials")):
            raise Error(f"This result has no table {str(which)[:40]}. {suggest(which, tables)}")
        return optional("pandas", "A DataFrame").DataFrame(self.to_json()[which])

    def plot(self, which: str = "trials") -> Chart:
        """Error against time for the "trials", or the error from each of the most sensitive "layers"."""
        if which not in (pictures := {"trials": self._error_against_time, "layers": self._sensitivities}):
            raise Error(f"This result has no picture {str(which)[:40]}. {suggest(which, pictures)}")
        return pictures[which]()

    def _blocks(self) -> Iterator[Block]:
        count, floats = len(self.layers), len(self.float_layers)
        yield Paragraph(f"{self.path}: {count - floats} of {count} layers in int8, for {self.target}", strong=True)
        speed = f"{units.duration(self.seconds)}, against {units.duration(self.float_seconds)} in float"
        speed += ": no faster" * (self.seconds >= self.float_seconds)
        summary = [
            ("SQNR", f"{self.sqnr:.1f} dB on {self.set_aside_samples} samples set aside (at least {self.min_sqnr:g})"),
            ("modelled " * self.modelled + "time", speed),
            ("calibration", f"{self.calibrator}, on {self.calibration_samples} samples"),
            ("types", f"{self.activations} activations, and int8 weights within ±{self.largest_weight}"),
        ]
        yield Table((), summary)
        yield Picture("Error against time", self.plot)
        rows = [
            (
                each.name,
                each.op,
                f"{each.sqnr:.1f} dB",
                units.duration(each.float_seconds),
                units.duration(each.int8_seconds),
                each.dtype + (f", for {each.reason}" if each.reason else ""),
            )
            for each in self.layers
        ]
        yield Table(("layer", "op", "SQNR if it alone is int8", "in float", "in int8", "chosen"), rows)

    def _error_against_time(self) -> Chart:
        scale, unit = time_unit([self.float_seconds, *(each.seconds for each in self.trials)])
        time = f"time from the layers' {'modelled' if self.modelled else 'measured'} times ({unit})"
        chart = Chart(f"Error against time, for {self.model}", time, "error (% of the output)")
        axes = chart.axes
        points = [(each.seconds * scale, _percent(each.sqnr)) for each in self.trials]
        expected = [(seconds * scale, _percent(sqnr)) for seconds, sqnr in self.forecast]
        axes.plot(*zip(*expected, strict=True), color=COLOURS[4], label="expected, as layers\nreturn to float")
        axes.plot(*zip(*points, strict=True), "o", color=COLOURS[0], label="tried")
        [written] = (point for each, point in zip(self.trials, points, strict=True) if each.chosen)
        axes.plot(*written, "*", color=COLOURS[1], markersize=14, label="written")
        axes.plot(self.float_seconds * scale, 0, "s", color=COLOURS[2], label="float", clip_on=False)
        axes.axhline(_percent(self.min_sqnr), color=GREY, ls="--", lw=1, label=f"{self.min_sqnr:g} dB")
        axes.set_ylim(bottom=0)
        chart._legend()
        return chart

    def _sensitivities(self) -> Chart:
        worst = self.layers[:_MOST_BARS]
        return bars(
            f"The most sensitive layers of {self.model}",
            "error if the layer alone is int8 (% of the output)",
            [each.name for each in worst],
            [_percent(each.sqnr) for each in worst],
            [f"{each.sqnr:.1f} dB" + ", kept in float" * bool(each.reason) for each in worst],
            [COLOURS[bool(each.reason)] for each in worst],
        )


def _percent(sqnr: float) -> float:
    return 100 * 10 ** (-sqnr / 20)
