"""Use each dependency once, as a user would. It writes into the current folder."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

import tilescout as ts
from tilescout.backends.cuda import toolchain
from tilescout.deploy import load

MATMUL = "matmul:m=16,n=48,k=32,const_b=1,bias=1,act=gelu"
CONV = "conv2d:n=1,ic=8,h=8,w=8,oc=8,kernel=3"
ATTENTION = "attention:batch=1,heads=2,q_len=16,kv_len=16,dim=16"
MODEL = """<ir_version: 10, opset_import: ["": 17]>
model (float[4, 4] x) => (float[4, 4] y) { product = MatMul(x, x) y = Softmax(product) }"""


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "tilescout", *arguments], stdout=subprocess.PIPE, check=True).stdout


assert b"--peer" in command("bench", "--help")
Path("job.toml").write_text(f'trials = 6\nworkloads = ["{MATMUL}"]')
command("tune", "job.toml")
assert ts.build(MATMUL).origin == "tuned"
assert len(ts.records(MATMUL)) == 6
Path("bench.json").write_bytes(command("bench", MATMUL, CONV, ATTENTION, "--rounds", "1", "--json"))
for result in json.loads(Path("bench.json").read_text())["results"]:
    # ONNX Runtime has Attention from 1.23.
    peers = {"openvino"} if result["workload"].startswith("attention") else {"openvino", "onnxruntime"}
    assert peers <= result["timings"].keys(), result["absent"]
command("report", "--bench", "bench.json")
assert "<svg" in Path("report.html").read_text()

onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
command("check", "model.onnx")
ts.compile("model.onnx").export("model.tsk")
np.testing.assert_allclose(load("model.tsk")(np.ones((4, 4), "f"))["y"], 0.25)
assert ts.build("matmul:m=8,n=8,k=8,dtype=bfloat16").checked

toolchain.find_tool = lambda name: None  # as on a machine without nvcc
ts.build("matmul:m=64,n=64,k=64,dtype=float16", "cuda:sm_80").export("cuda.tsk")
