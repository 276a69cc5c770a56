"""What benchmarks/gpu.py measures with PyTorch: a GPU's limits, and times under sustained load."""

import functools
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

import tilescout as ts
from tilescout.backends.cuda.lock import exclusive
from tilescout.peers import prepare_peers
from tilescout.peers.torch_calls import as_torch

Call = Callable[[], Any]
# A graph holds calls for about this long, so that launching it takes no share of the time.
_GRAPH_SECONDS = 2e-3
_MOST_CALLS = 100


def limit_share(work: Any, seconds: float) -> tuple[str, float]:
    """The nearer of the two limits, and the share of it that a call of this length reaches."""
    bits = 8 * work.inputs[0].bytes // max(1, work.inputs[0].size)
    least = {"arithmetic": work.flops / peak_flops(bits), "bandwidth": work.bytes / peak_bandwidth()}
    limit = max(least, key=least.__getitem__)
    return limit, least[limit] / seconds


@functools.cache
def peak_flops(bits: int) -> float:
    """cuBLAS's rate on large matrices of zeros, which draw too little power to lower the clock."""
    tensor_cores = bits < 32
    size = 8192 if tensor_cores else 4096
    if bits == 8 and torch.cuda.get_device_capability() >= (8, 9):
        a, one = torch.zeros(size, size, dtype=torch.float8_e4m3fn, device="cuda"), torch.ones(1, device="cuda")
        call = functools.partial(torch._scaled_mm, a, a.mT, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    else:
        a = torch.zeros(size, size, dtype=getattr(torch, "int8" if bits == 8 else f"float{bits}"), device="cuda")
        call = functools.partial(torch._int_mm if bits == 8 else torch.matmul, a, a.mT)
    with exclusive():
        return 2 * size**3 / min(_seconds(call, 1) for _ in range(5))


@functools.cache
def peak_bandwidth() -> float:
    """Bytes read and written in a second by the faster of a large sum and a large copy."""
    source, copy = torch.zeros(2, 2**28, device="cuda")
    with exclusive():
        reading, copying = (
            min(_seconds(call, 2) for _ in range(4)) for call in (source.sum, lambda: copy.copy_(source))
        )
    return source.nbytes / min(reading, copying / 2)


def sustained(work: Any, kernel: Any, peers: list[str], seconds: float) -> dict[str, float]:
    """The time of a call when calls follow each other with no pause and no flush, for `seconds` in all for each."""
    inputs = work.sample_inputs()
    tensors = {name: as_torch(array).cuda() for name, array in inputs.items()}
    bound = kernel.bind(**{each.name: tensors[each.name] for each in work.inputs if each.constant})
    ours = functools.partial(bound, *(tensors[name] for name in bound.operands))
    with ExitStack() as stack:
        calls = {"tilescout": functools.partial(ours, out=ours())}
        calls |= prepare_peers(stack, work, ts.target("cuda"), inputs, peers)[0]
        with exclusive():
            graphs = {name: _graph(call) for name, call in calls.items()}
            samples: dict[str, list[float]] = {name: [] for name in calls}
            # There and back, so that each meets the chip as hot as the others do.
            for name in [*calls, *reversed(calls)]:
                graph, count, length = graphs[name]
                samples[name].append(_seconds(graph.replay, max(1, round(seconds / 2 / length))) / count)
    return {name: statistics.mean(each) for name, each in samples.items()}


def _graph(call: Call) -> tuple[Any, int, float]:
    """A graph of calls, their number, and its time."""
    call()
    count, graph = max(1, min(_MOST_CALLS, int(_GRAPH_SECONDS / _seconds(call, 3)))), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(count):
            call()
    graph.replay()
    return graph, count, _seconds(graph.replay, 2)


def _seconds(call: Call, count: int) -> float:
    """One call is queued first, to hide the host's time for the rest."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / count
