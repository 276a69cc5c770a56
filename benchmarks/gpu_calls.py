"""The host's time for one call of a small matmul on a GPU, beside PyTorch's. Contenders take turns."""

import itertools
import statistics
import time

import torch

import tilescout as ts

CALLS, ROUNDS = 200, 21


def main() -> None:
    kernel = ts.build("matmul:m=128,n=128,k=128,dtype=float16", "cuda")
    a, other, b, out = torch.randn(4, 128, 128, dtype=torch.float16, device="cuda")
    moving = itertools.cycle((a, other))
    cases = {
        "a new result": lambda function: function(a, b),
        "`out=`": lambda function: function(a, b, out=out),
        "another input at each call": lambda function: function(next(moving), b),
    }
    print(torch.cuda.get_device_name(), "\n| call | tilescout | `torch.matmul` |\n|---|---|---|")
    for name, case in cases.items():
        times: dict[object, list[float]] = {kernel: [], torch.matmul: []}
        for _, function in itertools.product(range(ROUNDS), times):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                case(function)
            times[function].append(1e6 * (time.perf_counter() - start) / CALLS)
        print(f"| {name} | " + " | ".join(f"{statistics.median(each):.1f} us" for each in times.values()) + " |")


if __name__ == "__main__":
    main()
