"""The file of weights: a mark, and then each array's bytes from the start of a cache line."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilescout.c_export.names import MARK
from tilescout.deploy.arrays import CACHE_LINE

_CHUNK_WORDS = 1 << 16


class WeightsFile(NamedTuple):
    offsets: dict[str, int]
    bytes: int
    # As `has_checksum` in machine.h computes it.
    checksum: tuple[int, int]


def write_weights(path: Path, weights: Mapping[str, np.ndarray]) -> WeightsFile:
    offsets = {}
    with path.open("wb") as file:
        file.write(MARK.encode())
        for name, array in weights.items():
            file.write(bytes(-file.tell() % CACHE_LINE))
            offsets[name] = file.tell()
            file.write(array.reshape(-1).view(np.uint8).data)
        file.write(bytes(-file.tell() % CACHE_LINE))
    return WeightsFile(offsets, path.stat().st_size, _checksum(path))


def _checksum(path: Path) -> tuple[int, int]:
    total = total_of_totals = 0
    with path.open("rb") as file:
        while (totals := np.frombuffer(file.read(8 * _CHUNK_WORDS), np.uint64).cumsum()).size:
            total_of_totals += total * totals.size + int(totals.sum())
            total += int(totals[-1])
    return total % 2**64, total_of_totals % 2**64
