"""Whole models on a modelled NPU.

python benchmarks/npu_models.py accuracy FOLDER   ResNet-50 and ViT-base against FOLDER/whole_models.csv
python benchmarks/npu_models.py sweep             100 chips for one Llama block
python benchmarks/npu_models.py large             a graph of Llama 70B's size
"""

import argparse
import csv
import resource
import tempfile
import time
from pathlib import Path

import npu_graphs

import tilescout as ts

GRAPHS = {"ResNet-50": npu_graphs.resnet50, "ViT-base": npu_graphs.vit_base}
CHIPS = {"n150": "npu:wormhole", "p150": "npu:blackhole"}
AXES = {
    "l1.bytes": [2**19, 3 * 2**18, 2**20, 3 * 2**19, 2**21],
    "dram.gb_per_s": [144, 288, 432, 576, 1152],
    "grid.rows": [4, 6, 8, 12],
}


def accuracy(options):
    """The published rates are for a stream of batches, which two command queues and a trace keep full."""
    print("| Images a second | Card | Batch | Published | Modelled | Ratio | Gain of the plan |\n" + "|---" * 7 + "|")
    for row in csv.DictReader((options.folder / "whole_models.csv").read_text().splitlines()):
        if row["model"] in GRAPHS and row["machine"] in CHIPS:
            batch, published = int(row["batch"]), float(row["images_per_s"])
            chip = ts.target(CHIPS[row["machine"]], changes={"dispatch.queues": 2})
            why = ts.explain(GRAPHS[row["model"]](batch), chip, dtype="bfp8")
            rate = batch / why.interval_seconds
            figures = f"{published:,.0f} | {rate:,.0f} | {rate / published:.2f} | {why.gain:.2f}x"
            print(f"| {row['model']} | {row['machine']} | {batch} | {figures} |", flush=True)


def sweep(options):
    axes = {name: values[: options.values] for name, values in AXES.items()}
    with tempfile.TemporaryDirectory() as logs:
        result = ts.sweep_targets(npu_graphs.llama(), "npu:wormhole", axes, dtype="bfloat16", logs=logs)
    print(result)


def large(options):
    graph = npu_graphs.llama(layers=80, tokens=2048, width=8192, hidden=28672, heads=64)
    why = ts.explain(graph, ts.target("npu:wormhole", changes={"dram.bytes": 2**38}), dtype="bfloat16")
    print(f"{len(why.layers)} layers, {why.memory['weights'] / 2**30:.0f} GiB of weights, {why.seconds:.2f} s modelled")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parsers = {each: commands.add_parser(each.__name__) for each in (accuracy, sweep, large)}
    for command, own in parsers.items():
        own.set_defaults(command=command)
    parsers[accuracy].add_argument("folder", type=Path)
    parsers[sweep].add_argument("--values", type=int, help="only the first so many of each key")
    options, start = parser.parse_args(), time.perf_counter()
    options.command(options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"\nThat took {time.perf_counter() - start:.0f} s, and {peak:.2f} GiB in this process.")


if __name__ == "__main__":
    main()
