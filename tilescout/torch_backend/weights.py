"""Notice that a parameter or a buffer has changed since it was laid out.

A write through `.data` leaves a tensor's version as it is, and an inference tensor has none. So each storage is marked
copy-on-write, with no copy. PyTorch drops that mark before anything may write, and a checksum then says if it did.
"""

import itertools
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilescout.deploy import arrays

_is_marked, _address = torch._C._is_cow_tensor, torch._C._data_address
# Several builds may watch one storage, so each must learn that another has renewed its mark.
_marks: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_numbers = itertools.count(1)
_latest_mark = 0
# The mapping that a storage was read from, into which someone may still have a pointer.
_mappings: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
# PyTorch 2.11 cannot.
CAN_MOVE_STORAGE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
# The weight itself, and its storage's Python object.
_OWN_USES = 2
# A prime, so that no reordering of rows or channels keeps every sum.
_COLUMNS = 1021


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """On a CPU, without a copy."""
    return arrays.as_array(tensor.detach().cpu(), "a weight")


def can_watch(weight: torch.Tensor) -> bool:
    """Whether every write to it goes through PyTorch. Memory that NumPy or another process shares does not."""
    storage = weight.untyped_storage()
    if not _mark(weight) and weight.is_cpu and CAN_MOVE_STORAGE and _in_private_file_mapping(_address(weight)):
        # A loaded checkpoint. In PyTorch's own memory it can be marked.
        _mappings[storage] = storage.clone()
        storage._swap_data_ptr_(_mappings[storage])
    # `numpy()` fixes a storage's size, and its array holds a tensor.
    return _mark(weight) and (storage.resizable() or torch._C._storage_Use_Count(storage._cdata) <= _OWN_USES)


class Watch:
    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._checksums = list(map(_checksum, weights))
        self._places = _places(weights)
        self._start(weights)

    def untouched(self, weights: Sequence[torch.Tensor]) -> bool:
        return self._mark == _latest_mark and all(map(_is_marked, weights)) and _places(weights) == self._places

    def changed(self, weights: Sequence[torch.Tensor]) -> set[int]:
        """Which have moved, have other values, or can be watched no longer."""
        if self.untouched(weights):
            return set()
        changed = {number for number, place in enumerate(_places(weights)) if place != self._places[number]}
        touched = [number for number, weight in enumerate(weights) if _stamp(weight) != self._stamps[number]]
        # All are queued before one is read, which waits for a GPU.
        equal = {number: (_checksum(weights[number]) == self._checksums[number]).all() for number in touched}
        changed |= {number for number, same in equal.items() if not (same and can_watch(weights[number]))}
        if not changed:
            self._start(weights)
        return changed

    def _start(self, weights: Sequence[torch.Tensor]) -> None:
        for weight in weights:
            _mark(weight)
        self._stamps, self._mark = list(map(_stamp, weights)), _latest_mark


def _places(weights: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return list(zip(map(_address, weights), map(torch.Tensor.storage_offset, weights), strict=True))


def _checksum(weight: torch.Tensor) -> torch.Tensor:
    """On the weight's device. Its bits as a table of words: the sum of each row and of each column, and the rest."""
    stored = weight.detach().permute(sorted(range(weight.ndim), key=weight.stride, reverse=True))
    data = stored.contiguous().view(-1).as_strided((weight.numel(),), (1,)).view(torch.uint8)
    if (whole := len(data) - len(data) % (8 * _COLUMNS)) == 0:
        return data.clone()
    table = (data.clone() if data.storage_offset() % 8 else data)[:whole].view(torch.int64).view(-1, _COLUMNS)
    return torch.cat([table.sum(0).view(torch.uint8), table.sum(1).view(torch.uint8), data[whole:]])


def _mark(weight: torch.Tensor) -> bool:
    """Memory that PyTorch did not allocate cannot be marked."""
    global _latest_mark
    if not _is_marked(weight):
        with suppress(RuntimeError):
            torch._lazy_clone(weight.detach())
            _marks[weight.untyped_storage()] = _latest_mark = next(_numbers)
    return _is_marked(weight)


def _stamp(weight: torch.Tensor) -> int | None:
    return _marks.get(weight.untyped_storage(), 0) if _is_marked(weight) else None


def _in_private_file_mapping(address: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        start, end = (int(each, 16) for each in span.split(b"-"))
        if start <= address < end:
            return permissions.endswith(b"p") and inode != b"0"
    return False
