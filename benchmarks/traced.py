"""How near the family `traced` comes to `packed`, on shapes that a register tile divides.

Usage: python benchmarks/traced.py [--threads 2] [--seconds 0]
With `--seconds`, each family is first tuned for that long on each shape. Otherwise both run their defaults.
"""

import argparse
import statistics
import tempfile

import tilescout as ts

WORKLOADS = (
    "matmul:m=96,n=128,k=128",
    "matmul:m=768,n=768,k=768",
    "matmul:m=1024,n=1024,k=1024",
    "matmul:m=384,n=512,k=512,trans_b=1",
    "matmul:batch=12,m=192,n=192,k=64",
    "matmul:m=192,n=1536,k=384,const_b=1",
    "matmul:m=192,n=384,k=1536,const_b=1,bias=1,act=relu",
    "matmul:m=192,n=1536,k=384,const_b=1,bias=1,act=gelu",
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=0)
    options = parser.parse_args()
    ratios = []
    with tempfile.TemporaryDirectory() as logs:
        where = {"threads": options.threads, "logs": logs}
        for work in WORKLOADS:
            for family in ("packed", "traced") if options.seconds else ():
                ts.tune(work, family=family, seconds=options.seconds, **where)
            times = {
                name: each.seconds for name, each in ts.compare(work, "packed", "traced", **where).contenders.items()
            }
            ratios.append(times["packed"] / times["traced"])
            print(f"{work:56} packed {times['packed'] * 1e6:9.1f} us  traced {ratios[-1]:.2f}x as fast", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
