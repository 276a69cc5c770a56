"""Run a model on a GPU straight from PyTorch's tensors: no copy, and one launch on the current stream.

A CUDA graph holds addresses. PyTorch's allocator gives a loop the same few, so each set that comes again gets a graph.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tilescout.deploy.cuda import driver
from tilescout.deploy.cuda.device_arrays import torch_stream_getter
from tilescout.deploy.cuda.launch import ALIGNMENT
from tilescout.deploy.cuda.streams import wait_for
from tilescout.deploy.model import Model

_MOST_GRAPHS = 32
# After so many sets of addresses, all are forgotten.
_MOST_SEEN = 4096


class Replay:
    def __init__(self, model: Model) -> None:
        self._model, self._lock, self._current_stream = model, threading.Lock(), torch_stream_getter()
        self._last_stream: int | None = None
        self._seen: set[Any] = set()
        self._graphs: dict[Any, Callable[[int], None]] = {}

    def __call__(
        self, inputs: Mapping[str, torch.Tensor], out: Mapping[str, torch.Tensor], sizes: Mapping[str, int]
    ) -> None:
        # A number that changes between calls comes as a tensor on the CPU.
        tensors = {name: x.contiguous() if x.ndim else x.cuda(0) for name, x in inputs.items()} | dict(out)
        addresses = tuple(map(_address, tensors.values()))
        key, stream = (addresses, *sizes.values()), self._current_stream(0)
        with self._lock:
            # All calls share the model's buffers.
            if self._last_stream not in (None, stream):
                wait_for(driver.device(0), stream, self._last_stream)
            self._last_stream = stream
            if launch := self._graphs.get(key):
                launch(stream)
                return
            self._model(out=out, **{name: tensors[name] for name in inputs})
            if key in self._seen and len(self._graphs) < _MOST_GRAPHS and not any(x % ALIGNMENT for x in addresses):
                self._graphs[key] = self._model._executor.bound(dict(zip(tensors, addresses, strict=True)))
            if len(self._seen) >= _MOST_SEEN:
                self._seen, self._graphs = set(), {}
            self._seen.add(key)


def _address(tensor: torch.Tensor) -> int:
    """`data_ptr` would drop the mark of a weight that another region watches."""
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size()
