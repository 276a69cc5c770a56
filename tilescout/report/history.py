"""What a search did: its progress, its predictions, the knobs that mattered, and its failures."""

import collections
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescout.errors import Error
from tilescout.logs.record import Record, fastest, ranked
from tilescout.report import units
from tilescout.report.display import Block, Displayable, Paragraph, Picture, Table
from tilescout.report.frames import flops_of, to_frame
from tilescout.report.plots import GREY, Chart, bars, literal, style, time_unit

# With fewer trials of one family than this, a knob's effect cannot be told from chance.
_FEWEST_FOR_EFFECTS = 12
_MOST_SERIES = 7


@dataclass(frozen=True, repr=False)
class History(Displayable):
    """The trials of one workload on one target, in order."""

    workload: str
    records: list[Record]

    @property
    def title(self) -> str:
        return next((each.title for each in self.records if each.title != each.workload), self.workload)

    @property
    def flops(self) -> int | None:
        return next(filter(None, map(flops_of, self.records)), None)

    def to_pandas(self) -> Any:
        return to_frame(self.records)

    def best_so_far(self) -> list[float]:
        """The shortest time after each trial, in seconds: infinite until one works."""
        return list(itertools.accumulate((_seconds(each) if each.ok else math.inf for each in self.records), min))

    def knob_effects(self) -> dict[str, float]:
        """For the best family, the share by which each knob moved a trial's time, on average. Largest first.

        These are SHAP values of trees fitted to the logarithm of the time, so they hold for the points tried.
        """
        trials = self._of_best_family()
        varied = [name for name in (trials[0].knobs if trials else ()) if len({t.knobs[name] for t in trials}) > 1]
        if len(trials) < _FEWEST_FOR_EFFECTS or not varied:
            return {}
        import xgboost

        ranks = [_ranks([trial.knobs[name] for trial in trials]) for name in varied]
        data = xgboost.DMatrix(np.array(ranks).T, label=np.log([each.score for each in trials]), nthread=1)
        trees = xgboost.train({"max_depth": 3, "eta": 0.1, "nthread": 1, "verbosity": 0}, data, 80)
        effects = np.expm1(np.abs(trees.predict(data, pred_contribs=True)[:, :-1]).mean(axis=0))
        return dict(sorted(zip(varied, effects.tolist(), strict=True), key=lambda pair: -pair[1]))

    def plot(self, which: str = "progress") -> Chart:
        """One picture: "progress", "predictions" or "knobs"."""
        if which not in (pictures := self._pictures()):
            have = ", ".join(pictures) or "none"
            raise Error(f"These {len(self.records)} trials give no {which} picture. They give: {have}.")
        return pictures[which]()

    def _pictures(self) -> dict[str, Callable[[], Chart]]:
        possible = {
            "progress": (self._working(), self._progress),
            "predictions": (len(self._predictions()) > 2, self._predicted_against_measured),
            "knobs": (self.knob_effects(), self._knobs),
        }
        return {name: draw for name, (enough, draw) in possible.items() if enough}

    def _blocks(self, analyse: bool = True) -> Iterator[Block]:
        failed = len(self.records) - len(self._working())
        yield Paragraph(f"{self.title}: {len(self.records)} trials, {failed} failed")
        if rows := self._families():
            yield Table(("family", "trials", f"best {self._time}", "speed", "knobs"), rows)
        if analyse and (effects := self.knob_effects()):
            yield Paragraph("Knobs by effect: " + ", ".join(f"{name} {effect:.0%}" for name, effect in effects.items()))
        if failed:
            yield Table(FAILURE_HEADINGS, failures(self.records))
        if analyse:
            yield from (Picture(name.capitalize(), draw) for name, draw in self._pictures().items())

    @property
    def _time(self) -> str:
        return "modelled time" if any(each.modelled for each in self.records) else "time"

    def _working(self) -> list[Record]:
        return [each for each in self.records if each.ok]

    def _families(self) -> list[tuple[object, ...]]:
        counts, flops = collections.Counter(each.family for each in self.records), self.flops
        best: dict[str, Record] = {}
        for record in ranked(self.records):
            best.setdefault(record.family, record)
        return [
            (
                name,
                counts[name],
                units.duration(each.seconds),
                units.rate(flops, each.seconds) if flops else "-",
                " ".join(f"{knob}={value}" for knob, value in each.knobs.items()),
            )
            for name, each in best.items()
        ]

    def _of_best_family(self) -> list[Record]:
        best = fastest(self.records)
        return [t for t in self._working() if best and (t.family, t.knobs.keys()) == (best.family, best.knobs.keys())]

    def _predictions(self) -> list[tuple[float, float]]:
        return [(guess, _seconds(each)) for each in self._working() if (guess := each.predicted) and 0 < guess < 1e300]

    def _progress(self) -> Chart:
        scale, unit = time_unit(map(_seconds, self._working()))
        chart = Chart("Progress of the search", "trial", f"{self._time} ({unit})")
        named = [name for name, *_ in self._families()][:_MOST_SERIES]
        series: dict[object, list[tuple[int, float]]] = {name: [] for name in named}
        for number, record in enumerate(self.records, 1):
            if record.ok:
                name = record.family if record.family in named else "other families"
                series.setdefault(name, []).append((number, _seconds(record) * scale))
        for number, (label, points) in enumerate(series.items()):
            chart.axes.plot(*zip(*points, strict=True), ls="", ms=4, label=literal(label, 24), **style(number))
        trials = range(1, len(self.records) + 1)
        chart.axes.step(trials, np.array(self.best_so_far()) * scale, GREY, where="post", zorder=1, label="best so far")
        if failed := [number for number, record in zip(trials, self.records, strict=True) if not record.ok]:
            at_top = chart.axes.get_xaxis_transform()
            chart.axes.plot(failed, [0.98] * len(failed), "kx", transform=at_top, label="failed")
        chart.axes.xaxis.get_major_locator().set_params(integer=True)
        chart._logarithmic("y")
        chart._legend()
        return chart

    def _predicted_against_measured(self) -> Chart:
        from scipy import stats

        scale, unit = time_unit(measured for _, measured in self._predictions())
        guesses, times = np.array(self._predictions()).T * scale
        title = "The cost model's predictions, each made before its trial"
        found = "measured time" if self._time == "time" else self._time
        chart = Chart(title, f"predicted time ({unit})", f"{found} ({unit})")
        ends = [min(*guesses, *times) / 1.1, max(*guesses, *times) * 1.1]
        chart.axes.plot(ends, ends, "--", color=GREY, lw=1, label="exact")
        ranks = (
            f"\nrank correlation {stats.spearmanr(guesses, times)[0]:.2f}" if np.ptp(guesses) and np.ptp(times) else ""
        )
        chart.axes.plot(guesses, times, ls="", ms=4, label=f"{len(times)} trials{ranks}", **style(0))
        chart._logarithmic("x")
        chart._logarithmic("y")
        chart._legend()
        return chart

    def _knobs(self) -> Chart:
        effects, trials = self.knob_effects(), self._of_best_family()
        title = f"Which knobs matter: {len(trials)} trials of {trials[0].family}"
        shares = [100 * effect for effect in effects.values()]
        return bars(title, "mean effect on the time (%)", list(effects), shares, [f"{each:.1f}%" for each in shares])


FAILURE_HEADINGS = ("failures", "outcome", "family", "cause (of the first)")


def failures(records: Iterable[Record]) -> list[tuple[int, str, str, str]]:
    """Commonest first. Causes that differ only in their numbers are one."""
    groups: dict[tuple[str, ...], list[Record]] = {}
    for record in records:
        if not record.ok:
            pattern = re.sub(r"-?\d[\d,.e+-]*|\bnan\b", "", brief_cause(record))
            groups.setdefault((record.outcome, record.family, pattern), []).append(record)
    rows = [(len(each), each[0].outcome, each[0].family, brief_cause(each[0])) for each in groups.values()]
    return sorted(rows, key=lambda row: -row[0])


def brief_cause(record: Record) -> str:
    """TVM puts the whole program between the primitive that failed and the reason."""
    before, _, rest = (record.cause or "").partition("The IR with diagnostic is:")
    return (before + rest.rpartition("Error message: ")[2]).replace("ScheduleError: ", "")[:500]


def _seconds(record: Record) -> float:
    return record.seconds or math.inf


def _ranks(values: list[Any]) -> list[int]:
    order = sorted(set(values), key=lambda value: (isinstance(value, str), value))
    return [order.index(value) for value in values]
