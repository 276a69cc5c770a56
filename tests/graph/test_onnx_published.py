"""Published models, whole."""

import runpy
import subprocess
import sys

import numpy as np
import onnx
import pytest
from folders import ROOT
from onnx_models import agrees, operators

import tilescout as ts
from tilescout.graph.tasks import model_tasks

with_random_weights = runpy.run_path(str(ROOT / "benchmarks/model_zoo.py"))["with_random_weights"]


def minilm(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name)
    except Exception as error:
        pytest.skip(f"all-MiniLM-L6-v2 cannot be downloaded: {error}")


def test_minilm_matches_onnx_runtime_and_ranks_sentences(tmp_path):
    pytest.importorskip("tokenizers")
    ids = np.random.default_rng(0).integers(1000, 30000, (2, 24))
    mask = (np.arange(24) < np.array([[24], [11]])).astype(np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    compiled = agrees(onnx.load(minilm("onnx/model.onnx")), inputs, 1e-5)
    assert [operators(compiled).count(op) for op in ("matmul", "attention", "layer_norm")] == [36, 6, 13]
    compiled.export(tmp_path / "minilm.tsk")
    script = [sys.executable, ROOT / "examples/rank_sentences.py", "--tokenizer", minilm("tokenizer.json")]
    done = subprocess.run([*script, tmp_path / "minilm.tsk", "a sleeping kitten"], capture_output=True, check=True)
    assert b"The cat is asleep" in done.stdout.splitlines()[0]


def test_every_matmul_of_quantised_minilm_is_an_integer_one():
    counts = model_tasks(minilm("onnx/model_quantized.onnx"), ts.target("cpu"), ["input_ids=1x128"]).workloads
    assert sum(count for work, count in counts.items() if work.dtype == "uint8") == 36
    assert {work.op for work in counts if work.dtype != "uint8"} == {"attention", "layer_norm"}


def test_resnet_50_is_all_channels_last_with_its_epilogues_fused():
    counts = model_tasks(with_random_weights("resnet50"), ts.target("cpu"), []).workloads
    convolutions = [work for work, count in counts.items() for _ in range(int(count)) if work.op == "conv2d"]
    assert len(convolutions) == 53
    assert all(work.layout == "nhwc" and work.bias for work in convolutions)
    assert sum(work.residual for work in convolutions) == 16
    assert sum(work.act == "relu" for work in convolutions) == 49
