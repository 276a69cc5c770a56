"""What the display of a model's explanation adds for an NPU."""

from collections.abc import Iterator
from typing import Any

from tilescout.report import units
from tilescout.report.display import Block, Paragraph, Table


def plan_summary(facts: dict[str, Any]) -> Iterator[Block]:
    verdict, dispatch, memory = facts["verdict"], facts["dispatch"], facts["memory"]
    yield Paragraph(f"{verdict['sentence']} {verdict['advice']}")
    computed = [each for each in facts["tensors"] if not each["weight"]]
    weights = sum(each["bytes"] for each in facts["tensors"] if each["weight"] and each["memory"] == "l1")
    parts = (f"{name} {units.duration(seconds)}" for name, seconds in facts["breakdown"].items() if seconds)
    programs = f"{dispatch['programs']} programs, {dispatch['distinct_programs']} distinct"
    rows = {
        "floats": f"held and multiplied as {facts['dtype']}" if facts["dtype"] else "on the host",
        "time": ", ".join(parts),
        "layer by layer": f"{units.duration(facts['layer_by_layer_seconds'])}: the plan gains {facts['gain']:.2f}x",
        "in L1": f"{sum(each['memory'] == 'l1' for each in computed)} of {len(computed)} activations, and "
        f"{units.size(weights)} of weights; at most {units.size(memory['l1_peak'])} of a core's "
        f"{units.size(memory['l1_available'])}",
        "dispatch": f"{dispatch['mode']}, queues={dispatch['queues']}, {programs}",
        "first inference": f"{units.duration(facts['cold_seconds'])}, with a cold program cache",
        "in a stream": f"one every {units.duration(facts['interval_seconds'])}",
        "unvalidated": f"energy {units.energy(facts['energy']['joules'])}, area {facts['area']['mm2']:,.0f} mm2",
    }
    yield Table((), list(rows.items()))


def region_blocks(facts: dict[str, Any]) -> Iterator[Block]:
    rows = [
        (each["device"], each["layers"], each["first"], each["last"], units.duration(each["seconds"]), each["reason"])
        for each in facts["regions"]
    ]
    yield Table(("device", "layers", "first", "last", "modelled time", "why not on the NPU"), rows)
    moves = [
        (
            *(each[name] for name in ("kind", "from", "to", "detail")),
            units.size(each["bytes"]),
            units.duration(each["seconds"]),
            "in the layers' times" if each["within_layers"] else "extra",
        )
        for each in facts["moves"]
    ]
    yield Table(("move", "from", "to", "detail", "size", "modelled time", "counted"), moves)
