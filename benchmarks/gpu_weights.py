"""Time 4-bit weights on a GPU beside PyTorch's kernel, our bfloat16 and a bare read of the same bytes.

python benchmarks/gpu_weights.py --rows 1 16 64 --n 14336 --k 4096
"""

import argparse
import statistics
from contextlib import ExitStack
from functools import partial

import torch
import triton
import triton.language as tl

import tilescout as ts
from tilescout.backends.cuda.clock import cold_clock
from tilescout.deploy.kernel import Kernel
from tilescout.measure.timing import Call
from tilescout.peers.torch_calls import as_torch
from tilescout.peers.torch_cuda import tinygemm


def call_of(kernel: Kernel, inputs: dict) -> Call:
    bound = kernel.bind(**{name: array for name, array in inputs.items() if name != "a"})
    a = as_torch(inputs["a"]).cuda()
    return partial(bound, a, out=bound(a))


@triton.jit
def _read(words, found, size, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    loaded = tl.load(words + places, places < size, 0, eviction_policy="evict_first")
    tl.store(found + places, loaded, loaded != 0)


def bare_read(size: int) -> Call:
    """The limit: a kernel that only reads so many bytes, timed with its launch like the rest."""
    words = torch.zeros(size // 16 * 4, dtype=torch.int32, device="cuda")
    call = partial(_read[(triton.cdiv(len(words), 8192),)], words, words, len(words), 8192, num_warps=8)
    call()
    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 8, 16, 32, 64])
    parser.add_argument("--n", type=int, default=14336)
    parser.add_argument("--k", type=int, default=4096)
    parser.add_argument("--group", type=int, default=128)
    options = parser.parse_args()
    print(torch.cuda.get_device_name())
    print("| m | time | share of the limit | our bfloat16 | ratio | PyTorch | ratio |" + "\n" + "|---" * 7 + "|")
    for m in options.rows:
        plain = ts.matmul(m=m, n=options.n, k=options.k, dtype="bfloat16", trans_b=True, const_b=True)
        coded = plain.replace(weights="int4", group=options.group)
        inputs = coded.sample_inputs()
        with ExitStack() as stack:
            calls = [call_of(ts.build(coded, "cuda"), inputs), bare_read(coded.bytes)]
            calls += [call_of(ts.build(plain, "cuda"), plain.sample_inputs())]
            calls += [stack.enter_context(tinygemm(coded, inputs, 1))]
            rounds = [[1e6 * cold_clock(call, 0.01) for call in calls] for _ in range(9)]
        ours, limit, *others = map(statistics.median, zip(*rounds, strict=True))
        cells = " | ".join(f"{each:.1f} us | {each / ours:.2f}x" for each in others)
        print(f"| {m} | {ours:.1f} us | {limit / ours:.0%} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
