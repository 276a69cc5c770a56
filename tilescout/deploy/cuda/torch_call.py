"""The short path of a call: PyTorch tensors that are on the current GPU, and that the kernel can use as they are.

A launch takes the host a few microseconds, so here every line of Python counts.
"""

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from tilescout.deploy.cuda.device_arrays import torch_stream_getter
from tilescout.deploy.cuda.launch import ALIGNMENT, Launcher
from tilescout.ir.operand import Operand

_FACTS = attrgetter("shape", "dtype", "device", "layout")


class TorchCall:
    """It returns None before it launches anything if a tensor needs a copy or an error, which the long path gives."""

    def __init__(
        self,
        launcher: Launcher,
        constants: Mapping[str, int],
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        sizes: Mapping[str, int],
    ) -> None:
        torch = sys.modules["torch"]
        self._addresses, self.ordinal = dict(constants), launcher.device.ordinal
        self._names, self._sizes = zip(*((each.name, each.bytes) for each in (*inputs, *outputs)), strict=True)
        device = torch.device("cuda", self.ordinal)
        self._facts = [(x.shape, getattr(torch, x.dtype, None), device, torch.strided) for x in (*inputs, *outputs)]
        self._input_facts = self._facts[: len(inputs)]
        # Other subclasses may have no memory of their own.
        self._classes = frozenset((torch.Tensor, torch.nn.Parameter))
        self._is_contiguous, self._address = torch.Tensor.is_contiguous, torch.Tensor.data_ptr
        self._stream, self._current_device = torch_stream_getter(), torch._C._cuda_getDevice
        self._allocators = [_allocator(torch, each, device) for each in outputs]
        self._stage, self._lock = launcher.stage("main", sizes), launcher.lock
        self._last: tuple[int, ...] = ()

    def __call__(self, values: Sequence[Any], outs: Sequence[Any] | None) -> Sequence[Any] | None:
        """`outs` has every output, or is None."""
        given, facts = ((*values, *outs), self._facts) if outs else (values, self._input_facts)
        if not (
            self._classes.issuperset(map(type, given))
            and list(map(_FACTS, given)) == facts
            and all(map(self._is_contiguous, given))
            and self._current_device() == self.ordinal
        ):
            return None
        if fresh := not outs:
            outs = [allocate() for allocate in self._allocators]
            given = (*values, *outs)
        call = (self._stream(self.ordinal), *map(self._address, given))
        with self._lock:
            if call != self._last:
                stream, *addresses = call
                if math.gcd(*addresses) % ALIGNMENT or (not fresh and self._overlap(addresses)):
                    return None
                self._last = ()
                self._addresses.update(zip(self._names, addresses))  # noqa: B905  (strict costs time)
                self._stage.point(self._addresses, stream)
                self._last = call
            self._stage.start()
        return outs

    def _overlap(self, addresses: list[int]) -> bool:
        """Whether an output shares memory with another operand."""
        return any(
            -self._sizes[output] < addresses[output] - addresses[other] < self._sizes[other]
            for output in range(len(self._input_facts), len(addresses))
            for other in range(output)
        )


def _allocator(torch: Any, operand: Operand, device: Any) -> Callable[[], Any]:
    """`torch.empty` takes as long as a launch. Inductor's own call skips the dispatcher, and uses the current GPU."""
    public = functools.partial(torch.empty, operand.shape, dtype=getattr(torch, operand.dtype), device=device)
    try:
        allocate = torch._C._dynamo.guards._empty_strided_cuda
    except AttributeError:
        return public
    return functools.partial(allocate, operand.shape, public(device="meta").stride(), public.keywords["dtype"])
