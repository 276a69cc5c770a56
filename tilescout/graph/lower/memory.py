"""Give each tensor a buffer, and reuse a buffer once nothing will read it again."""

from collections.abc import Iterable, Sequence

from tilescout.graph.tensor import Tensor
from tilescout.ir.sizes import highest


def assign_buffers(
    inputs: Iterable[Tensor], steps: Sequence[tuple[Sequence[Tensor], Sequence[Tensor]]], kept: Iterable[Tensor]
) -> tuple[dict[Tensor, int], list[int]]:
    """Each written tensor's buffer, and the buffers' sizes. A step is the tensors that it reads and that it writes."""
    steps = [((), tuple(inputs)), *steps]
    last_use = {tensor: number for number, (reads, writes) in enumerate(steps) for tensor in (*reads, *writes)}
    last_use |= dict.fromkeys(kept, len(steps))
    homes: dict[Tensor, int] = {}
    sizes: list[int] = []
    # The most recently freed first, since a cache may still hold it.
    free: list[int] = []
    for number, (reads, writes) in enumerate(steps):
        for tensor in (each for each in writes if each not in homes):
            size = highest(tensor.bytes)
            fitting = [buffer for buffer in free if sizes[buffer] >= size]
            if free:
                homes[tensor] = min(fitting, key=sizes.__getitem__) if fitting else max(free, key=sizes.__getitem__)
                free.remove(homes[tensor])
            else:
                homes[tensor] = len(sizes)
                sizes.append(0)
            sizes[homes[tensor]] = max(sizes[homes[tensor]], size)
        free[:0] = [homes[x] for x in dict.fromkeys((*reads, *writes)) if x in homes and last_use[x] == number]
    return homes, sizes
