"""The libraries that kernels are compared with, and the terms of the comparison."""

import importlib.util
import os
import subprocess
import sys
from contextlib import ExitStack, nullcontext

import pytest
from folders import ROOT

import tilescout as ts
from tilescout.backends import backend_of
from tilescout.backends.cpu.runner import CpuRunner
from tilescout.backends.cuda.target import TYPICAL
from tilescout.exploration.bench import checked_peers
from tilescout.ir.elementwise import ACTIVATIONS
from tilescout.logs import store
from tilescout.peers import numpy_cpu

MATMUL, CONV = "matmul:m=24,n=48,k=64", "conv2d:n=1,ic=16,h=8,w=8,oc=16,kernel=3,pad=1"
ATTENTION = "attention:batch=2,heads=4,q_len=16,kv_len=16,dim=16"
needs_openvino = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="OpenVINO is not installed")


def absent(text, peer):
    """Why the peer fails to give the reference's result, if it does."""
    with ExitStack() as stack:
        calls, reasons = checked_peers(stack, CpuRunner(ts.workload(text), ts.target("cpu", 1)), [peer])
    assert (peer in calls) != (peer in reasons)
    return reasons.get(peer)


@pytest.mark.parametrize("peer", ["onnxruntime", pytest.param("openvino", marks=needs_openvino)])
@pytest.mark.parametrize(
    "text",
    [
        f"{MATMUL},const_b=1,trans_b=1,bias=1,act=gelu,residual=1",
        f"{MATMUL},batch=2",
        f"{MATMUL},const_b=1,dtype=uint8,narrow_weights=1",
        f"{CONV},bias=1,act=relu",
        f"{CONV},layout=nhwc,groups=16",
        "conv2d_transpose:n=1,ic=8,h=4,w=4,oc=8,kernel=4,stride=2",
        f"{ATTENTION},causal=1,kv_heads=2,layout=blhd",
        f"{ATTENTION},mask=1",
    ],
)
def test_a_peer_computes_the_workload(text, peer):
    if peer == "onnxruntime" and text.startswith("attention"):
        pytest.importorskip(peer, minversion="1.23")
    assert absent(text, peer) is None


@pytest.mark.parametrize("fields", ["weights=int4,group=16,weight_zeros=1,bias=1", "weights=int8,activations=int8"])
def test_matmul_n_bits_computes_coded_weights(fields):
    assert absent(f"{MATMUL},{fields}", "onnxruntime") is None


@needs_openvino
@pytest.mark.parametrize("text", [f"{MATMUL},const_b=1,bias=1,act=relu", CONV, ATTENTION])
def test_openvino_computes_bfloat16(text):
    assert absent(f"{text},dtype=bfloat16", "openvino") is None


@pytest.mark.parametrize("peer", ["numpy", "onnxruntime", "openvino", "torch"])
def test_a_peer_computes_every_activation(peer):
    if not importlib.util.find_spec(peer):
        pytest.skip(f"{peer} is not installed")
    for act in ACTIVATIONS:
        assert absent(f"{MATMUL},const_b=1,bias=1,act={act}", peer) is None, act


@pytest.mark.gpu
@pytest.mark.parametrize("act", ACTIVATIONS)
def test_gpu_peers_compute_every_activation(act):
    if not ts.target("cuda:sm_90").runnable:
        pytest.skip("needs a Hopper GPU")
    pytest.importorskip("triton")
    work, target = ts.workload(f"{MATMUL},dtype=float16,bias=1,act={act}"), ts.target("cuda")
    with ExitStack() as stack:
        runner = backend_of(target).runner_class()(work, target)
        _calls, reasons = checked_peers(stack, runner, ["cublas", "cublas_fused", "triton"])
    assert set(reasons) == (set() if act in ("relu", "gelu_tanh") else {"cublas_fused"}), reasons


@pytest.mark.parametrize("stage", ["preparing", "calling"])
def test_a_library_that_fails_is_left_out_with_its_reason(monkeypatch, stage):
    def fail(*_):
        raise NotImplementedError("no such\noperator")

    monkeypatch.setattr(numpy_cpu, "prepare", fail if stage == "preparing" else lambda *_: nullcontext(fail))
    assert absent(MATMUL, "numpy") == "it failed with NotImplementedError: no such operator"


@needs_openvino
def test_openvino_is_held_to_the_same_precision_and_threads():
    from tilescout.peers import onnx_graph, openvino_cpu

    work = ts.workload(f"{MATMUL},const_b=1")
    graph = onnx_graph.PeerGraph(work, work.sample_inputs())
    for threads in range(1, min(2, len(os.sched_getaffinity(0))) + 1):
        setting = openvino_cpu.infer_request(graph.serialised(), graph.feeds, threads).get_compiled_model().get_property
        assert setting("INFERENCE_PRECISION_HINT").get_type_name() == "f32"
        assert (setting("DYNAMIC_QUANTIZATION_GROUP_SIZE"), setting("INFERENCE_NUM_THREADS")) == (0, threads)
    assert "held to float32" in absent(f"{MATMUL},dtype=float16", "openvino")
    assert absent(f"{CONV},dtype=uint8,narrow_weights=1,zero_point=3,out_dtype=float32,bias=1", "openvino") is None


# It has the real package's name and sends nothing: it only notes what is asked of it.
STAND_IN = """
class Telemetry:
    def __init__(self, *arguments, **options):
        pass

    def send_event(self, *event):
        print("sent", *event)
"""


@needs_openvino
@pytest.mark.parametrize(
    ("script", "sends"),
    [
        ("import openvino", True),
        ("compare(); import openvino, openvino_telemetry; openvino.convert_model", False),
        ("import openvino_telemetry as first; compare(); assert sys.modules['openvino_telemetry'] is first", False),
    ],
    ids=["the stand-in is reached", "installed", "imported already"],
)
def test_openvino_sends_no_telemetry(tmp_path, script, sends):
    (package := tmp_path / "openvino_telemetry").mkdir()
    (package / "__init__.py").write_text(STAND_IN)
    (package / "backend.py").write_text("backend_ga4 = None")
    start = f"""
import sys; sys.path.insert(0, {str(tmp_path)!r})
def compare():
    import tilescout as ts
    from tilescout.peers.openvino_cpu import prepare
    work = ts.workload({MATMUL!r})
    with prepare(work, work.sample_inputs(), 1) as call:
        call()
"""
    done = subprocess.run([sys.executable, "-c", start + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ("sent" in done.stdout) == sends


@pytest.mark.parametrize(("seconds", "hidden"), [("60", [True, True]), ("0", [False])])
def test_the_gpu_benchmark_hides_the_shipped_records_when_it_tunes(monkeypatch, seconds, hidden):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    gpu, shipped, seen = importlib.import_module("gpu"), store.SHIPPED, []

    class FreshProcesses(nullcontext):
        def __init__(self, *_):
            super().__init__(self)

        def map(self, function, works):
            for work in works:
                with monkeypatch.context() as patch:
                    patch.setattr(store, "SHIPPED", shipped)
                    function(work)
            return ()

    def note(work, target, logs, **_):
        seen.append(not any(each.paths() for each in (*store.Store(logs).and_shipped(), store.Store.priors())))
        raise ts.TuningError("there is no GPU")

    monkeypatch.setattr(store, "SHIPPED", shipped)
    monkeypatch.setattr(gpu, "ProcessPoolExecutor", FreshProcesses)
    for name, value in {"tune": note, "bench": note, "target": lambda _: TYPICAL["sm_90"]}.items():
        monkeypatch.setattr(ts, name, value)
    monkeypatch.setattr(sys, "argv", ["gpu.py", MATMUL, "--seconds", seconds])
    with pytest.raises(ts.TuningError):
        gpu.main()
    assert seen == hidden
