"""Whole models on a modelled NPU.

python benchmarks/npu_models.py accuracy FOLDER   ResNet-50 and ViT-base against FOLDER/whole_models.csv
python benchmarks/npu_models.py scaling FOLDER    the same on 1 to 32 chips, each with a part of the batch
python benchmarks/npu_models.py sweep             100 chips for one Llama block
python benchmarks/npu_models.py large             a graph of Llama 70B's size, on 32 chips or on --target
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
BOXES = {"n150": "npu:wormhole", "n300": "npu:n300", "QuietBox_Wormhole": "npu:t3000", "Galaxy_Wormhole": "npu:galaxy"}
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


def scaling(options):
    """Each speed-up is over the same source's figure for one chip."""
    print("| Images a second | Chips | Batch | Published | Modelled | Ratio | Published speed-up | Modelled speed-up |")
    print("|---" * 8 + "|")
    single = {}
    for row in csv.DictReader((options.folder / "whole_models.csv").read_text().splitlines()):
        if row["model"] in GRAPHS and row["machine"] in BOXES:
            batch, published = int(row["batch"]), float(row["images_per_s"])
            box = ts.target(BOXES[row["machine"]], changes={"dispatch.queues": 2})
            why = ts.explain(GRAPHS[row["model"]](batch), box, dtype="bfp8", split={"data": int(row["chips"])})
            rate = batch / why.interval_seconds
            first = single.setdefault(row["model"], (published, rate))
            figures = f"{published:,.0f} | {rate:,.0f} | {rate / published:.2f}"
            gains = f"{published / first[0]:.2f} | {rate / first[1]:.2f}"
            print(f"| {row['model']} | {row['chips']} | {batch} | {figures} | {gains} |", flush=True)


def sweep(options):
    axes = {name: values[: options.values] for name, values in AXES.items()}
    with tempfile.TemporaryDirectory() as logs:
        result = ts.sweep_targets(npu_graphs.llama(), "npu:wormhole", axes, dtype="bfloat16", logs=logs)
    print(result)


def large(options):
    """A prompt of 2,048 tokens for each sequence, or with --decode one token after as many."""
    sizes = {"layers": 80, "width": 8192, "hidden": 28672, "heads": 64, "batch": options.batch}
    graph = npu_graphs.llama(tokens=1 if options.decode else 2048, cache=options.decode, **sizes)
    cache = {"shapes": {"past": "0..2047"}, "state": "auto"} if options.decode else {}
    why = ts.explain(graph, options.target, dtype="bfloat16", objective=options.objective, **cache)
    print(f"{len(why.layers)} layers, {why.seconds * 1e3:.0f} ms modelled, split as {why.to_json().get('split')}")
    print(f"A chip holds {why.memory['peak'] / 2**30:.1f} GiB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parsers = {each: commands.add_parser(each.__name__) for each in (accuracy, scaling, sweep, large)}
    for command, own in parsers.items():
        own.set_defaults(command=command)
    for command in (accuracy, scaling):
        parsers[command].add_argument("folder", type=Path)
    parsers[large].add_argument("--target", default="npu:galaxy")
    parsers[large].add_argument("--batch", type=int, default=1)
    parsers[large].add_argument("--decode", action="store_true")
    parsers[large].add_argument("--objective")
    parsers[sweep].add_argument("--values", type=int, help="only the first so many of each key")
    options, start = parser.parse_args(), time.perf_counter()
    options.command(options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"\nThat took {time.perf_counter() - start:.0f} s.", end=" ")
    print(f"This process used {time.process_time():.0f} s of CPU and {peak:.2f} GiB.")


if __name__ == "__main__":
    main()
