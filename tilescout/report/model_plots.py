"""The pictures of a model's explanation, drawn from its JSON."""

import functools
from collections.abc import Callable

from tilescout.report import explain_plots, units
from tilescout.report.explain_plots import Facts
from tilescout.report.plots import GREY, Chart, bars, style, time_unit

_MOST_BARS = 15
_KINDS = ("compute", "collective", "send", "host link", "host")


def available(facts: Facts) -> dict[str, Callable[[Facts], Chart]]:
    timeline = functools.partial(explain_plots.timeline, title=f"One inference of {facts['model']}")
    pictures: dict[str, tuple[object, Callable[[Facts], Chart]]] = {
        "timeline": ("timeline" in facts and facts["seconds"], _chips if "chips" in facts else timeline),
        "layers": (facts["layers"] and facts["seconds"], _layers),
        "memory": (facts.get("tensors"), _memory),
    }
    return {name: draw for name, (possible, draw) in pictures.items() if possible}


def _chips(facts: Facts) -> Chart:
    """A row for each chip, with its sends along the row's lower edge."""
    events, count = facts["timeline"]["traceEvents"], len(facts["chips"])
    chips = {each["tid"]: int(each["args"]["name"].split()[1]) for each in events if each["name"] == "thread_name"}
    scale, unit = time_unit([facts["seconds"]])
    spans: dict[str, dict[int, list[tuple[float, float]]]] = {kind: {} for kind in _KINDS}
    for each in (each for each in events if each["ph"] == "X"):
        own = spans[each["name"].partition(":")[0]].setdefault(chips[each["tid"]], [])
        own.append((each["ts"] / 1e6 * scale, each["dur"] / 1e6 * scale))
    title = f"One inference of {facts['model']}" + ": gaps are bubbles" * (len(facts["stages"]) > 1)
    chart = Chart(title, f"modelled time ({unit})", "chip", min(2 + 0.2 * count, 7))
    for number, (kind, rows) in enumerate(spans.items()):
        top, height = (0.2, 0.25) if kind == "send" else (-0.4, 0.6)
        for chip, own in rows.items():
            label = kind if chip == min(rows) else None
            chart.axes.broken_barh(own, (chip + top, height), facecolor=style(number)["color"], lw=0, label=label)
    chart.axes.set_yticks(range(0, count, -(-count // 16)))
    chart.axes.set_ylim(count - 0.4, -0.6)
    chart.axes.grid(False, axis="y")
    chart._legend()
    return chart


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
