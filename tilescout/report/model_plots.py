"""The pictures of a model's explanation, drawn from its JSON."""

import functools
from collections.abc import Callable

from tilescout.report import explain_plots, units
from tilescout.report.explain_plots import Facts
from tilescout.report.plots import GREY, Chart, bars, time_unit

_MOST_BARS = 15


def available(facts: Facts) -> dict[str, Callable[[Facts], Chart]]:
    timeline = functools.partial(explain_plots.timeline, title=f"One inference of {facts['model']}")
    pictures: dict[str, tuple[object, Callable[[Facts], Chart]]] = {
        "timeline": ("timeline" in facts and facts["seconds"], timeline),
        "layers": (facts["layers"] and facts["seconds"], _layers),
        "memory": (facts.get("tensors"), _memory),
    }
    return {name: draw for name, (possible, draw) in pictures.items() if possible}


def _layers(facts: Facts) -> Chart:
    slowest = sorted(facts["layers"], key=lambda each: -each["seconds"])[:_MOST_BARS]
    scale, unit = time_unit([slowest[0]["seconds"]])
    return bars(
        f"The slowest layers of {facts['model']}",
        f"{'modelled ' * facts.get('modelled', False)}time ({unit})",
        [f"{each['name']} ({each['op']})" for each in slowest],
        [each["seconds"] * scale for each in slowest],
        [units.duration(each["seconds"]) for each in slowest],
    )


def _memory(facts: Facts) -> Chart:
    used = [each["l1_bytes"] / 1024 for each in facts["layers"]]
    chart = Chart("One core's L1: live tensors and the kernel's buffers", "layer", "in use (KiB)")
    chart.axes.stairs(used, fill=True)
    chart.axes.axhline(facts["memory"]["l1_available"] / 1024, color=GREY, ls="--", lw=1)
    return chart
