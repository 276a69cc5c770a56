"""Tune definitions that are written in TE, and print a Markdown table of them against PyTorch and NumPy.

python benchmarks/definitions.py --threads 2 --seconds 20
python benchmarks/definitions.py --target cuda --seconds 60
"""

import argparse
import statistics
import tempfile

import torch
from definition_zoo import DEFINITIONS, Definition
from empty_log import hide_shipped_records
from torch.nn.attention import flex_attention

import tilescout as ts
from tilescout.measure.timing import paired_ratio
from tilescout.report import units


def on_tensors(function):
    return ts.baseline(function, convert=torch.from_dlpack)


def peers_of(definition: Definition, gpu: bool) -> dict:
    torch.compiler.reset()
    # A CUDA graph would copy the inputs, which kernels that are timed alone do not.
    mode = "max-autotune-no-cudagraphs" if gpu else None
    peers = {"eager": on_tensors(definition.in_torch)}
    if gpu and definition.flex:
        length = int(definition.tensors[0].shape[2])
        mask = flex_attention.create_block_mask(definition.flex["mask_mod"], None, None, length, length)
        flex = torch.compile(flex_attention.flex_attention, mode=mode, dynamic=False)
        peers["FlexAttention"] = on_tensors(lambda q, k, v: flex(q, k, v, definition.flex["score_mod"], mask))
    else:
        peers["torch.compile"] = on_tensors(torch.compile(definition.in_torch, mode=mode, dynamic=False))
    if definition.in_numpy and not gpu:
        peers["NumPy"] = ts.baseline(definition.in_numpy)
    return peers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=DEFINITIONS, help=", ".join(DEFINITIONS))
    parser.add_argument("--target", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=20, help="tuning time for each definition; 0 for none")
    options = parser.parse_args()
    if unknown := set(options.names) - set(DEFINITIONS):
        parser.error(f"unknown definitions: {', '.join(unknown)}")
    hide_shipped_records()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    target, gpu, ratios = ts.target(options.target, options.threads), options.target == "cuda", []
    print(f"{target.describe()}, PyTorch {torch.__version__}\n")
    print("| definition | family | time | fastest peer | its time | ratio |\n|---|---|---|---|---|---|")
    for name in options.names:
        definition = DEFINITIONS[name](gpu)
        work = ts.workload(definition.tensors, name=name, constants=definition.constants)
        with tempfile.TemporaryDirectory() as logs:
            if options.seconds:
                ts.tune(work, target, seconds=options.seconds, logs=logs)
            contenders = {"tilescout": ts.build(work, target, logs=logs)} | peers_of(definition, gpu)
            race = ts.compare(work, contenders, target=target, logs=logs)
        ours = race.contenders.pop("tilescout")
        against = {peer: paired_ratio(each.samples, ours.samples) for peer, each in race.contenders.items()}
        peer = min(against, key=against.get)
        ratios.append(against[peer])
        cells = (name, ours.family, units.duration(ours.seconds), peer, units.duration(race.contenders[peer].seconds))
        left_out = "".join(f" {each} is left out: {reason}" for each, reason in race.absent.items())
        print(f"| {' | '.join(cells)} | {against[peer]:.2f}x |{left_out}", flush=True)
    print(f"| geometric mean | | | | | **{statistics.geometric_mean(ratios):.2f}x** |")


if __name__ == "__main__":
    main()
