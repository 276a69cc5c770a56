"""PyTorch on the CPU, which means MKL and oneDNN."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from tilescout.measure.timing import Call
from tilescout.ops import Workload
from tilescout.peers.torch_calls import as_torch, torch_call


@contextmanager
def prepare(work: Workload, inputs: dict[str, np.ndarray], threads: int) -> Iterator[Call]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.inference_mode():
            yield torch_call(work, {name: as_torch(array) for name, array in inputs.items()})
    finally:
        torch.set_num_threads(before)
