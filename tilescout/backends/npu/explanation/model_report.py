"""What the display of a model's explanation adds for an NPU."""

import itertools
from collections.abc import Iterator
from typing import Any

from tilescout.backends.npu.planning.parallel.split import Split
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


def chip_blocks(facts: dict[str, Any]) -> Iterator[Block]:
    talk, bubbles, chips = facts["communication"], facts["bubbles"], facts["chips"]
    busy = sum(each["stage"] is not None for each in chips)
    rows = {
        "split": f"{_spell(facts['split'])}, for {facts['objective']}, on {busy} of {len(chips)} chips",
        "communication": f"{units.duration(talk['exposed_seconds'])} is not hidden, and "
        f"{units.duration(talk['hidden_seconds'])} is",
        "bubbles": f"{units.duration(bubbles['seconds'])}, {bubbles['share']:.0%} of the time",
    }
    yield Table((), list(rows.items()))
    sizes, times = ("weights", "state", "activations", "available"), ("seconds", "collective_seconds", "send_seconds")
    stages = []
    for stage in facts["stages"]:
        own = [each for each in chips if each["stage"] == stage["stage"]]
        stages.append(
            (
                stage["stage"],
                _spans([each["chip"] for each in own]),
                f"{stage['first']} to {stage['last']}",
                *(units.duration(stage[name]) for name in (*times, "idle_seconds")),
                *(units.size(own[0][name]) for name in sizes),
            )
        )
    yield Table(("stage", "chips", "layers", "a microbatch", "collectives", "send", "idle", *sizes[:3], "DRAM"), stages)
    planned = [
        (_spell(each), units.duration(each["seconds"]), units.duration(each["interval_seconds"]))
        for each in facts["splits"]
        if each["seconds"] is not None
    ]
    if len(facts["splits"]) > 1:
        yield Table((f"planned, of {len(facts['splits'])} splits that fit", "an inference", "in a stream"), planned)


def _spell(ways: dict[str, Any]) -> str:
    return str(Split(*(ways[name] for name in Split._fields)))


def _spans(numbers: list[int]) -> str:
    """As in 0-3, 8."""
    runs = ([each for _, each in run] for _, run in itertools.groupby(enumerate(numbers), lambda x: x[1] - x[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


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
