"""The pictures of an explanation, drawn from its JSON."""

from collections.abc import Callable
from typing import Any

from tilescout.report import units
from tilescout.report.plots import COLOURS, GREY, Chart, bars, literal, style, time_unit

Facts = dict[str, Any]
_MOST_TRACKS = 12


def available(facts: Facts) -> dict[str, Callable[[Facts], Chart]]:
    pictures = {
        "tiling": (facts.get("tiling"), _working_sets if facts.get("working_sets") else _memories),
        "roofline": (facts.get("roof") and facts["seconds"] and facts["flops"], _roofline),
        "timeline": (_spans(facts), timeline),
    }
    return {name: draw for name, (possible, draw) in pictures.items() if possible}


def _roofline(facts: Facts) -> Chart:
    roof = facts["roof"]
    peak, bandwidth = roof["flops_per_second"] / 1e9, roof["bytes_per_second"] / 1e9
    intensity, speed, ridge = facts["flops"] / facts["bytes"], facts["gflops"], peak / bandwidth
    left, right = min(intensity, ridge) / 8, max(intensity, ridge) * 8
    kind = "modelled speed" if facts["modelled"] else "speed"
    chart = Chart(f"Roofline ({roof['method']})", "operations per byte of operands (FLOP/B)", f"{kind} (GFLOP/s)")
    axes = chart.axes
    axes.plot(
        [left, ridge], [left * bandwidth, peak], "--", color=COLOURS[1], label=f"bandwidth: {bandwidth:,.0f} GB/s"
    )
    axes.plot([ridge, right], [peak, peak], color=COLOURS[0], label=f"arithmetic: {units.rate(peak * 1e9, 1)}")
    ceiling = min(peak, intensity * bandwidth)
    axes.plot([intensity, intensity], [speed, ceiling], ":", color=GREY)
    axes.plot(intensity, speed, "o", color="black", label=f"this kernel: {speed / ceiling:.0%} of the roof")
    axes.set_ylim(min(speed, left * bandwidth) / 2, max(peak, speed) * 2)
    chart._logarithmic("x")
    chart._logarithmic("y")
    chart._legend()
    return chart


def _working_sets(facts: Facts) -> Chart:
    sets = facts["working_sets"][::-1]
    title = "What each loop touches, against the caches"
    chart = Chart(title, "working set (KiB)", "loop, outermost first", height=1.6 + 0.34 * len(sets))
    axes, rows = chart.axes, range(len(sets))
    axes.barh(rows, [sum(each["arrays"].values()) / 1024 for each in sets], 0.7, color="#d0d0d0", label="all arrays")
    names = list(sets[0]["arrays"])
    for number, name in enumerate(names):
        # Arrays are often of one size, so each has a line of its own.
        heights = [row + 0.2 * (number - (len(names) - 1) / 2) for row in rows]
        axes.plot([each["arrays"][name] / 1024 for each in sets], heights, ls="", label=literal(name), **style(number))
    for memory in facts["tiling"][1:]:
        axes.axvline(size := memory["capacity"] / 1024, color=GREY, ls="--", lw=1)
        axes.annotate(f" {memory['memory']}", (size, 1), xycoords=("data", "axes fraction"), va="top", fontsize=9)
    axes.set_yticks(rows, [literal(f"{each['loop']} ({each['trips']})") for each in sets])
    axes.set_ylim(len(sets) - 0.4, -1)
    axes.grid(False)
    smallest = min(size for each in sets for size in each["arrays"].values())
    axes.set_xlim(smallest / 2048, 3 * max(facts["tiling"][-1]["capacity"], sum(sets[0]["arrays"].values())) / 1024)
    chart._logarithmic("x")
    chart._legend()
    return chart


def _memories(facts: Facts) -> Chart:
    tiling = facts["tiling"]
    shares = [100 * each["bytes"] / each["capacity"] if each["capacity"] else 0 for each in tiling]
    texts = [f"{units.size(each['bytes'])} of {units.size(each['capacity'])}" for each in tiling]
    chart = bars("The tiles against the memories", "share used (%)", [each["memory"] for each in tiling], shares, texts)
    chart.axes.axvline(100, color=GREY, ls="--", lw=1)
    chart.axes.set_xlim(0, 1.4 * max(100, *shares))
    return chart


def _spans(facts: Facts) -> dict[str, list[tuple[float, float]]]:
    """For each track of a trace in Chrome's format, the start and the length in seconds of its events."""
    timeline = facts.get("timeline") or []
    events = timeline.get("traceEvents", []) if isinstance(timeline, dict) else timeline
    named = (event for event in events if event.get("name") == "thread_name")
    names = {(event.get("pid"), event.get("tid")): event["args"]["name"] for event in named}
    first_core = next((event.get("pid") for event in events if event.get("ph") == "X"), None)
    tracks: dict[str, list[tuple[float, float]]] = {name: [] for (core, _), name in names.items() if core == first_core}
    for event in events:
        if event.get("ph") == "X" and event.get("pid") == first_core:
            name = names.get((first_core, event.get("tid")), str(event.get("tid")))
            tracks.setdefault(name, []).append((event["ts"] / 1e6, event["dur"] / 1e6))
    return dict([(name, spans) for name, spans in tracks.items() if spans][:_MOST_TRACKS])


def timeline(facts: Facts, title: str = "Timeline of one core: gaps are stalls") -> Chart:
    tracks = _spans(facts)
    title = "Timeline of the first chips and their links" if "transfers" in facts else title
    scale, unit = time_unit([max(start + length for spans in tracks.values() for start, length in spans)])
    chart = Chart(title, f"modelled time ({unit})", "", 1.2 + 0.4 * len(tracks))
    for row, spans in enumerate(tracks.values()):
        scaled = [(start * scale, length * scale) for start, length in spans]
        edge = 0.4 if len(spans) < 150 else 0
        chart.axes.broken_barh(scaled, (row - 0.35, 0.7), facecolor=style(row)["color"], edgecolor="white", lw=edge)
    chart.axes.set_yticks(range(len(tracks)), [literal(name) for name in tracks])
    chart.axes.invert_yaxis()
    chart.axes.grid(False, axis="y")
    return chart
