"""ONNX Runtime with all its optimisations."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnxruntime

from tilescout.measure.timing import Call
from tilescout.ops import Workload
from tilescout.peers import Unsupported
from tilescout.peers.onnx_graph import PeerGraph


@contextmanager
def prepare(work: Workload, inputs: dict[str, np.ndarray], threads: int) -> Iterator[Call]:
    if (work.dtype, work.out_dtype) not in (("float32", "float32"), ("int8", "int32"), ("uint8", "int32")):
        raise Unsupported("its CPU kernels are for float32, and for int8 with an int32 result")
    graph = PeerGraph(work, inputs)
    options, out = onnxruntime.SessionOptions(), graph.out
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(graph.serialised(), options, providers=["CPUExecutionProvider"])
    # Bound buffers are its quickest call: nothing is allocated or converted.
    binding = session.io_binding()
    for name, array in graph.feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output(graph.result, "cpu", 0, out.dtype, out.shape, out.ctypes.data)

    def call() -> np.ndarray:
        session.run_with_iobinding(binding)
        return out

    yield call
