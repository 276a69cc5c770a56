"""Time `torch.compile(backend="tilescout")` against Inductor, on published architectures with random weights.

    python benchmarks/torch_compile.py
    python benchmarks/torch_compile.py --device cuda --dtype float16 --batch 8 --mode max-autotune bert-base llama-block

It needs PyTorch and transformers. Images are channels-last, which is Inductor's faster layout.
"""

import argparse
import copy
import statistics
import time

import architectures
import torch
import transformers

from tilescout import torch_backend

_ROUNDS = 7
_ROUND_SECONDS = 0.3


def llama_block(batch):
    """One layer of Llama 3 8B, on one sequence of 256 tokens for each of the batch."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    model = transformers.LlamaModel(
        transformers.LlamaConfig(num_hidden_layers=1, vocab_size=8, use_cache=False, **sizes)
    )
    inputs = {"inputs_embeds": torch.randn(1, 256 * batch, 4096)}
    return architectures.Plain(model, list(inputs)).eval(), inputs


def load(name, batch, device, dtype):
    """The module, and its inputs in order."""
    module, inputs = llama_block(batch) if name == "llama-block" else architectures.build(name, batch)
    inputs = [x.to(device, dtype if x.is_floating_point() else x.dtype) for x in inputs.values()]
    inputs = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    return module.to(device, dtype, memory_format=torch.channels_last), inputs


def seconds(call, device, count=1):
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - start) / count


def median_times(calls, device, round_seconds=_ROUND_SECONDS):
    """They take turns, so that a slow spell of the machine falls on all of them."""
    counts = {way: 1 + int(round_seconds / min(seconds(call, device) for _ in range(4))) for way, call in calls.items()}
    rounds = [{way: seconds(call, device, counts[way]) for way, call in calls.items()} for _ in range(_ROUNDS)]
    return {way: statistics.median(each[way] for each in rounds) for way in calls}


def compare(name, arguments):
    """Inductor's time over tilescout's."""
    module, inputs = load(name, arguments.batch, arguments.device, getattr(torch, arguments.dtype))
    # The others take pointers to the weights, after which tilescout would have to look whether they have changed.
    other = copy.deepcopy(module)
    ours = torch.compile(module, backend="tilescout", options={"logs": arguments.logs, "seconds": arguments.seconds})
    ways = {"tilescout": ours, "inductor": torch.compile(other, mode=arguments.mode), "eager": other}
    calls = {way: lambda function=function: function(*inputs)[0] for way, function in ways.items()}
    first = {way: seconds(call, arguments.device) for way, call in calls.items()}
    ours, theirs = calls["tilescout"]().double(), calls["eager"]().double()
    print(f"{name}: relative error {(ours - theirs).norm() / theirs.norm():.1e}", *torch_backend.reports(), sep="\n  ")
    times = median_times(calls, arguments.device)
    for way, taken in times.items():
        ratio = taken / times["tilescout"]
        print(f"  {way:10} {taken * 1e3:9.3f} ms  {ratio:5.2f}x our time  first call {first[way]:5.1f} s", flush=True)
    return times["inductor"] / times["tilescout"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help=f"of llama-block, {', '.join(architectures.TABLE)}")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--logs")
    parser.add_argument("--seconds", type=float, help="tune each region for this long")
    parser.add_argument("--mode", help="Inductor's")
    parser.add_argument("--freezing", action="store_true", help="let Inductor treat the weights as constants too")
    arguments, ratios = parser.parse_args(), []
    with torch.no_grad(), torch._inductor.config.patch(freezing=arguments.freezing):
        for name in arguments.models or architectures.TABLE:
            torch.compiler.reset()
            ratios.append(compare(name, arguments))
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}x Inductor, and at least {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
