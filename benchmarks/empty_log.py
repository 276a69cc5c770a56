"""Searching from nothing. Run as a script, it is the `tilescout` command without the shipped records."""

from pathlib import Path

from tilescout import cli
from tilescout.logs import store


def hide_shipped_records() -> None:
    """They hold the benchmarks' own workloads. Each process must hide them for itself."""
    store.SHIPPED = Path(__file__).with_name("no shipped records")


if __name__ == "__main__":
    hide_shipped_records()
    cli.main()
