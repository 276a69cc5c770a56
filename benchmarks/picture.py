"""Draw the README's picture from the tables in the docs.

python benchmarks/picture.py
"""

import re
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"
# A label, the page, the table's number on it, and which of a row's ratios to take.
ROWS = [
    ("CPU matmul", "benchmarks.md", 0, 0),
    ("CPU int8 matmul", "benchmarks.md", 1, 0),
    ("CPU convolution", "benchmarks.md", 2, 0),
    ("CPU attention", "benchmarks.md", 3, 0),
    ("H100 matmul", "cuda.md", 0, 0),
    ("H100 convolution", "cuda.md", 1, 0),
    ("H100 attention", "cuda.md", 2, 1),
]


def ratios(page: str, table: int, column: int) -> list[float]:
    tables = [each for each in (DOCS / page).read_text().split("\n\n") if "| geometric mean" in each]
    lines = [line for line in tables[table].splitlines() if line.startswith("| `")]
    return [float(re.findall(r"\| ([\d.]+)x", line)[column]) for line in lines]


def main() -> None:
    figure, axes = plt.subplots(figsize=(7.5, 3.2), layout="constrained")
    for row, (_, *source) in enumerate(ROWS):
        values = ratios(*source)
        dots = axes.scatter(values, [row] * len(values), color="#0072B2", alpha=0.6)
        mean = axes.scatter(statistics.geometric_mean(values), row, color="#D55E00", marker="|", s=300, linewidth=2)
    axes.axvline(1, color="0.4", linewidth=1)
    axes.set_xscale("log")
    ticks = [0.5, 0.7, 1, 1.5, 2, 3, 4]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(ROWS)), [row[0] for row in ROWS])
    axes.set(xlabel="the fastest library's time over tilescout's", ylim=(len(ROWS) - 0.5, -0.5))
    axes.legend([dots, mean], ["a workload", "geometric mean"], loc="lower right", markerscale=0.8)
    figure.savefig(DOCS / "images" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
