"""Tune definitions that are written in TE, and print a Markdown table of them against PyTorch and NumPy.

python benchmarks/definitions.py --threads 2 --seconds 20
python benchmarks/definitions.py --target cuda --seconds 60
python benchmarks/definitions.py documents relative_buckets

For a GPU, most of the time goes to compiling, so each definition has a process and a share of the cores. First they all
fill Triton's cache of binaries. Then they all tune, taking turns on the GPU. Last, one at a time on an idle GPU,
PyTorch autotunes afresh and the contenders are timed.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from definition_zoo import DEFINITIONS, FURTHER
from empty_log import hide_shipped_records
from torch._inductor.utils import fresh_cache
from torch.nn.attention import flex_attention

import tilescout as ts
from tilescout.backends import backend_of
from tilescout.exploration.bench import OURS, checked_peers, time_choice
from tilescout.logs.store import Store
from tilescout.report import units
from tilescout.search.build import choose

ROUNDS = 9


def on_tensors(function):
    return ts.baseline(function, convert=torch.from_dlpack)


def with_flex_attention(flex, mode):
    """Its block mask is made once, outside the timing, even where it depends on an operand."""
    compiled, made = torch.compile(flex_attention.flex_attention, mode=mode, dynamic=False), []

    def call(q, k, v, *operands):
        if not made:
            mask_mod, score_mod = flex(*operands)
            made.extend([score_mod, flex_attention.create_block_mask(mask_mod, len(q), None, q.shape[2], k.shape[2])])
        return compiled(q, k, v, *made)

    return call


class Contest:
    """One definition. Its methods are the steps, in order."""

    def __init__(self, name, kind, threads, folder):
        hide_shipped_records()
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        self.gpu, self.target, self.folder = kind == "cuda", ts.target(kind, threads), Path(folder)
        self.definition = (DEFINITIONS | FURTHER)[name](self.gpu)
        self.work = ts.workload(self.definition.tensors, name=name, constants=self.definition.constants)
        self.runner = backend_of(self.target).runner_class()(self.work, self.target)

    def fill_cache(self):
        with self._peers():
            pass

    def tune(self, seconds):
        try:
            if seconds:
                ts.tune(self.work, self.target, seconds=seconds, logs=self.folder / "logs")
        except ts.TuningError as error:  # a dozen searches share one GPU, so one may get no turn
            print(f"{self.work.name} is untuned: {error}", flush=True)
        self.choice = choose(self.work, self.target, Store(self.folder / "logs"))

    def race(self):
        """The ratio, and the row of the table."""
        with self._peers() as (peers, absent):
            result = time_choice(self.choice, self.runner, peers, absent, ROUNDS, limits=False)
        ours, theirs = (units.duration(result.timings[each].seconds) for each in (OURS, result.fastest_peer))
        cells = (self.work.name, result.family, ours, result.fastest_peer, theirs, f"{result.ratio:.2f}x")
        left_out = "".join(f" {each} is left out: {reason}" for each, reason in absent.items())
        return result.ratio, f"| {' | '.join(cells)} |{left_out}"

    @contextlib.contextmanager
    def _peers(self):
        """Compiled and checked. Inductor remembers no choice from an earlier time."""
        definition = self.definition
        # A CUDA graph would copy the inputs, which kernels that are timed alone do not.
        mode = "max-autotune-no-cudagraphs" if self.gpu else None
        torch.compiler.reset()
        with fresh_cache(), contextlib.ExitStack() as stack:
            os.environ["TRITON_CACHE_DIR"] = str(self.folder / "triton")
            peers = {"eager": on_tensors(definition.in_torch)}
            if self.gpu and definition.flex:
                peers["FlexAttention"] = on_tensors(with_flex_attention(definition.flex, mode))
            else:
                peers["torch.compile"] = on_tensors(torch.compile(definition.in_torch, mode=mode, dynamic=False))
            if definition.in_numpy and not self.gpu:
                peers["NumPy"] = ts.baseline(definition.in_numpy)
            # The check holds the GPU's lock, so they compile before it. It reports any that fails.
            for each in peers.values():
                with contextlib.suppress(Exception), each.prepare(self.runner) as call:
                    call()
            yield checked_peers(stack, self.runner, (), peers)


contest = functools.cache(Contest)


def step(setting, method, *arguments):
    return getattr(contest(*setting), method)(*arguments)


def keep_to_share(number, count):
    """A search starts a builder for each core that it may use."""
    cores = sorted(os.sched_getaffinity(0))
    share = max(2, len(cores) // count)
    os.sched_setaffinity(0, {cores[(number * share + each) % len(cores)] for each in range(share)})
    torch._inductor.config.compile_threads = 1


def side_by_side(settings, seconds):
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        processes = {
            each: stack.enter_context(ProcessPoolExecutor(1, context, keep_to_share, (number, len(settings))))
            for number, each in enumerate(settings)
        }
        for call in (["fill_cache"], ["tune", seconds]):
            for future in [process.submit(step, each, *call) for each, process in processes.items()]:
                future.result()
        for each, process in processes.items():
            yield process.submit(step, each, "race").result()


def in_turn(settings, seconds):
    for each in (Contest(*setting) for setting in settings):
        each.tune(seconds)
        yield each.race()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=DEFINITIONS, help=", ".join(DEFINITIONS | FURTHER))
    parser.add_argument("--target", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=20, help="tuning time for each definition; 0 for none")
    options = parser.parse_args()
    if unknown := set(options.names) - set(DEFINITIONS | FURTHER):
        parser.error(f"unknown definitions: {', '.join(unknown)}")
    print(f"{ts.target(options.target, options.threads).describe()}, PyTorch {torch.__version__}\n")
    print("| definition | family | time | fastest peer | its time | ratio |\n|---|---|---|---|---|---|", flush=True)
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        settings = [(name, options.target, options.threads, folder) for name in options.names]
        for ratio, row in (side_by_side if options.target == "cuda" else in_turn)(settings, options.seconds):
            ratios.append(ratio)
            print(row, flush=True)
    print(f"| geometric mean | | | | | **{statistics.geometric_mean(ratios):.2f}x** |")


if __name__ == "__main__":
    main()
