"""`tilescout targets`."""

import tilescout
from tilescout.cli import options
from tilescout.cli.output import say_json, say_table
from tilescout.report import units


def targets(threads: options.Threads = None, as_json: options.Json = False) -> None:
    """List the targets, and what this machine can do with each."""
    options.skip_torch()
    rows = tilescout.list_targets(threads)
    if as_json:
        say_json(rows)
    else:
        say_table(
            ("target", "status", "parameters"), ((row.pop("name"), row.pop("status"), _parameters(row)) for row in rows)
        )


def _parameters(row: dict[str, object]) -> str:
    def spell(name: str, value: object) -> str:
        if name.endswith("_bytes") and isinstance(value, int):
            return f"{name.removesuffix('_bytes')} {units.size(value)}"
        return str(value) if name in ("device", "reason") else f"{name} {value}"

    return ", ".join(spell(*item) for item in row.items())
