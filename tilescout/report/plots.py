"""What every picture shares: its size, its colours and its units. matplotlib is imported when one is drawn."""

import io
import os
from collections.abc import Iterable, Sequence
from typing import Any

from tilescout.errors import Error
from tilescout.report.display import optional, printable

# Okabe and Ito's colours, which stay apart under every common kind of colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000")
MARKERS = "os^Dv<P"
GREY = "#666666"
_DOTS_PER_INCH = 90


class Chart:
    """A matplotlib `figure` and its `axes`. It shows itself in a notebook, with no need for pyplot."""

    def __init__(self, title: str, x_label: str, y_label: str, height: float = 3.4) -> None:
        self.figure = optional("matplotlib.figure", "A picture").Figure((7.5, height), layout="constrained")
        self.axes = axes = self.figure.subplots()
        axes.set_title(literal(title), loc="left", fontsize=11)
        axes.set(xlabel=literal(x_label), ylabel=literal(y_label), axisbelow=True)
        axes.set_prop_cycle(color=COLOURS)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e6e6e6")

    def save(self, path: str | os.PathLike[str]) -> None:
        """The format follows from the name: .png, .svg or .pdf."""
        try:
            self.figure.savefig(path, dpi=2 * _DOTS_PER_INCH)
        except (OSError, ValueError) as error:
            raise Error(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from None

    def __repr__(self) -> str:
        return f"<Chart: {self.axes.get_title('left')}>"

    def _repr_png_(self) -> bytes:
        from PIL import Image

        drawn, small = io.BytesIO(), io.BytesIO()
        self.figure.savefig(drawn, format="png", dpi=_DOTS_PER_INCH)
        # A palette makes the file a third of the size, and notebooks keep their pictures.
        Image.open(drawn).convert("RGB").quantize(255, Image.Quantize.MAXCOVERAGE).save(small, "png", optimize=True)
        return small.getvalue()

    def _legend(self) -> None:
        """Beside the axes, where it hides nothing."""
        self.figure.legend(loc="outside right center", frameon=False, fontsize=9)

    def _logarithmic(self, name: str) -> None:
        """With plain numbers at the ticks."""
        from matplotlib import ticker

        self.axes.set(**{f"{name}scale": "log"})
        axis = getattr(self.axes, f"{name}axis")
        low, high = axis.get_view_interval()
        steps = (1,) if high > 300 * low else (1, 2, 5) if high > 8 * low else (1, 1.5, 2, 3, 4, 6, 8)
        axis.set_major_locator(ticker.LogLocator(subs=steps) if high > 2.5 * low else ticker.MaxNLocator(6))
        axis.set_major_formatter(lambda value, _: f"{value:,.6g}" if value < 1e6 else f"{value:,.0f}")
        axis.set_minor_locator(ticker.NullLocator())


def literal(text: object, most: int = 100) -> str:
    """matplotlib reads text between dollar signs as mathematics."""
    shown = printable(text)
    return (shown if len(shown) <= most else shown[: most - 3] + "...").replace("$", r"\$")


def style(number: int) -> dict[str, str]:
    """Series differ in shape as well as in colour."""
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)]}


def time_unit(seconds: Iterable[float]) -> tuple[float, str]:
    """What to multiply these times by, and the unit that gives."""
    least = min(seconds, default=1.0)
    return (1.0, "s") if least >= 1 else (1e3, "ms") if least >= 1e-3 else (1e6, "µs")


def bars(
    title: str,
    x_label: str,
    names: Sequence[str],
    values: Sequence[float],
    texts: Sequence[str],
    colours: Sequence[str] | None = None,
    errors: Any = None,
) -> Chart:
    """Horizontal bars from the top down, each with a text at its end."""
    chart = Chart(title, x_label, "", height=1.1 + 0.3 * len(names))
    drawn = chart.axes.barh(range(len(names)), values, 0.7, color=colours or COLOURS[0], xerr=errors, ecolor=GREY)
    chart.axes.bar_label(drawn, [literal(text) for text in texts], padding=4, fontsize=9)
    chart.axes.set_yticks(range(len(names)), [literal(name, 48) for name in names], fontsize=9)
    chart.axes.invert_yaxis()
    chart.axes.margins(x=0.03 + 0.02 * max(map(len, texts), default=0))
    chart.axes.set_xlim(left=0)
    chart.axes.grid(False, axis="y")
    return chart
