"""The short path of a call: PyTorch tensors that are on one GPU, and that the kernel can use as they are."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tilescout.deploy.cuda.device_arrays import torch_stream_getter
from tilescout.deploy.cuda.launch import ALIGNMENT, Launcher
from tilescout.ir.operand import Operand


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
        self._launcher, self._constants, self._ordinal = launcher, constants, launcher.device.ordinal
        self._device, self._strided = torch.device("cuda", self._ordinal), torch.strided
        # Other subclasses may have no memory of their own.
        self._classes = (torch.Tensor, torch.nn.Parameter)
        self._inputs, self._outputs = (
            [(each.name, each.shape, getattr(torch, each.dtype, None), each.bytes) for each in operands]
            for operands in (inputs, outputs)
        )
        self._empty, self._stream, self._sizes = torch.empty, torch_stream_getter(), sizes

    def __call__(self, values: Sequence[Any], outs: Sequence[Any]) -> tuple[Any, ...] | None:
        addresses, spans, results = dict(self._constants), [], []
        for (name, shape, dtype, size), value in zip(self._inputs, values):  # noqa: B905  (strict costs time)
            if not (address := self._address(value, shape, dtype)):
                return None
            addresses[name] = address
            spans.append((address, address + size))
        for (name, shape, dtype, size), out in zip(self._outputs, outs):  # noqa: B905
            if out is None:
                out = self._empty(shape, dtype=dtype, device=self._device)
                address = out.data_ptr()
            elif not (address := self._address(out, shape, dtype)) or any(
                start < address + size and address < end for start, end in spans
            ):
                return None
            addresses[name] = address
            spans.append((address, address + size))
            results.append(out)
        self._launcher.run(addresses, self._stream(self._ordinal), "main", self._sizes)
        return tuple(results)

    def _address(self, value: Any, shape: tuple[int, ...], dtype: Any) -> int:
        """Zero unless it is a dense, aligned tensor of this shape and type on this GPU."""
        if type(value) in self._classes and value.layout is self._strided and value.device == self._device:  # noqa: SIM102
            if value.shape == shape and value.dtype is dtype and value.is_contiguous():
                return 0 if (address := value.data_ptr()) % ALIGNMENT else address
        return 0
