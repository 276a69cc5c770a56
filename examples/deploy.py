"""Tune all-MiniLM-L6-v2's first feed-forward layer, export it with its real weights, and run it in a fresh process.

pip install ".[examples]" && python examples/deploy.py
"""

import argparse
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

TOKENS = 128


def download_weights() -> tuple[np.ndarray, np.ndarray]:
    import onnx
    from huggingface_hub import hf_hub_download

    graph = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    # The exporter gave the weights a number for a name, so they are found through the bias that follows them.
    bias = next(name for name in constants if name.endswith("layer.0.intermediate.dense.bias"))
    add = next(node for node in graph.node if bias in node.input)
    matmul = next(node for node in graph.node if node.op_type == "MatMul" and node.output[0] in add.input)
    return constants[matmul.input[1]], constants[bias]


def tune_and_export(folder: Path, seconds: float) -> None:
    import tilescout as ts

    weight, bias = download_weights()
    work = ts.matmul(m=TOKENS, n=weight.shape[1], k=weight.shape[0], const_b=1, bias=1, act="gelu")
    print(f"Tuning {work} for {seconds:g} s", flush=True)
    ts.tune(work, seconds=seconds)
    ts.build(work, require="tuned").bind(b=weight, bias=bias).export(folder / "layer.tsk")
    np.savez(folder / "weights.npz", weight=weight, bias=bias)


def deploy(folder: Path) -> None:
    """All that a deploy script needs is these first lines. The rest compares with NumPy."""
    from tilescout.deploy import load

    layer = load(folder / "layer.tsk")
    tokens = np.random.default_rng(0).standard_normal((TOKENS, 384), np.float32)
    result = layer(tokens)

    from scipy.special import erf

    weight, bias = np.load(folder / "weights.npz").values()

    def with_numpy() -> np.ndarray:
        hidden = tokens @ weight + bias
        return hidden * (1 + erf(hidden * math.sqrt(0.5))) / 2

    np.testing.assert_allclose(result, with_numpy(), rtol=1e-4, atol=1e-4)
    print(f"The {layer.origin} kernel matches NumPy to {np.abs(result - with_numpy()).max():.1e}.")
    print(f"tilescout         {milliseconds(lambda: layer(tokens)):.2f} ms")
    print(f"NumPy             {milliseconds(with_numpy):.2f} ms")
    print(f"its matmul alone  {milliseconds(lambda: tokens @ weight):.2f} ms")


def milliseconds(call: Callable[[], object]) -> float:
    time.sleep(0.3)  # for the last contender's threads to stop spinning
    times = []
    for _ in range(100):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=20, help="tuning time")
    parser.add_argument("--run", type=Path, metavar="FOLDER", help="only run the layer that this folder holds")
    options = parser.parse_args()
    if options.run:
        deploy(options.run)
        return
    with tempfile.TemporaryDirectory() as folder:
        tune_and_export(Path(folder), options.seconds)
        sys.exit(subprocess.run([sys.executable, __file__, "--run", folder], check=False).returncode)


if __name__ == "__main__":
    main()
