"""Notice that a parameter or a buffer has changed since it was laid out.

A write through `.data` leaves a tensor's version as it is, and an inference tensor has none. So each storage is marked
copy-on-write, with no copy. PyTorch drops that mark before anything may write, and a checksum then says if it did.
"""

import itertools
import weakref
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from tilescout.deploy import arrays

_is_marked, _address = torch._C._is_cow_tensor, torch._C._data_address
# Several builds may watch one storage, so each must learn that another has renewed its mark.
_marks: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_numbers = itertools.count(1)
_latest_mark = 0
_SAMPLES = 16


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """On a CPU, without a copy."""
    return arrays.as_array(tensor.detach().cpu(), "a weight")


class Watch:
    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._checksums = list(map(_checksum, weights))
        self._places = _places(weights)
        self._start(weights)

    def changed(self, weights: Sequence[torch.Tensor]) -> set[int]:
        """Which have moved, or have other values."""
        places = _places(weights)
        quiet = self._mark == _latest_mark and all(map(_is_marked, itertools.compress(weights, self._marked)))
        if quiet and places == self._places and all(_stamp(weights[n], x) == stamp for n, x, stamp in self._unmarked):
            return set()
        samples, changed = {number: sample for number, sample, _ in self._unmarked}, set()
        for number, weight in enumerate(weights):
            touched = _stamp(weight, samples.get(number)) != self._stamps[number]
            if places[number] != self._places[number] or (touched and _checksum(weight) != self._checksums[number]):
                changed.add(number)
        if not changed:
            self._start(weights)
        return changed

    def _start(self, weights: Sequence[torch.Tensor]) -> None:
        self._marked = list(map(_mark, weights))
        samples = [None if marked else _sample(each) for each, marked in zip(weights, self._marked, strict=True)]
        self._stamps = list(map(_stamp, weights, samples))
        rows = zip(itertools.count(), samples, self._stamps)
        self._unmarked = [row for row in rows if row[1] is not None]
        self._mark = _latest_mark


def _places(weights: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return list(zip(map(_address, weights), map(torch.Tensor.storage_offset, weights), strict=True))


def _checksum(weight: torch.Tensor) -> int:
    return zlib.crc32(np.ascontiguousarray(as_array(weight)).reshape(-1).view(np.uint8).data)


def _mark(weight: torch.Tensor) -> bool:
    """Memory that PyTorch did not allocate, such as a mapped file's, cannot be marked."""
    global _latest_mark
    if not _is_marked(weight):
        with suppress(RuntimeError):
            torch._lazy_clone(weight.detach())
            _marks[weight.untyped_storage()] = _latest_mark = next(_numbers)
    return _is_marked(weight)


def _sample(weight: torch.Tensor) -> np.ndarray:
    """A view of some of its elements, if they are in the CPU's memory."""
    if not weight.is_cpu:
        return np.empty(0)
    step = _SAMPLES ** (1 / max(weight.ndim, 1))
    spread: Any = (*(slice(None, None, max(1, int(size / step))) for size in weight.shape), ...)
    return as_array(weight)[spread]


def _stamp(weight: torch.Tensor, sample: np.ndarray | None) -> Any:
    if sample is not None:
        return 0 if weight.is_inference() else weight._version, sample.tobytes()
    return _marks.get(weight.untyped_storage(), 0) if _is_marked(weight) else None
