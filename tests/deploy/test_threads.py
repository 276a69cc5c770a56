import os
import subprocess
import sys

import pytest

LIFETIME = """
import gc, os, threading, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np, psutil
import tilescout as ts
from tilescout.measure.imports import skip_torch

skip_torch()
work, ones = "matmul:m=96,n=96,k=96", np.ones((96, 96), "f")
threads = lambda: psutil.Process().num_threads()
right = lambda: all((kernel(ones, ones) == 96).all() for _ in range(2000))
ts.build(work, threads=1)
before = threads()

# The first threaded library holds the pool, and outlives its kernel.
ts.build(work, threads=2)
gc.collect()
kernel = ts.build(work + ",trans_b=1", threads=2)
assert right() and threads() == before + 1, "one worker serves every kernel, whatever TVM_NUM_THREADS says"

time.sleep(0.05)
assert right(), "a sleeping worker wakes"

def call_with_the_others():
    first = right()
    together.wait()
    return first and right()

counts = []
together = threading.Barrier(3, lambda: counts.append(threads()))
with ThreadPoolExecutor(3) as pool:
    assert all(each.result() for each in [pool.submit(call_with_the_others) for _ in range(3)])
assert counts == [before + 1 + 3 * 2], "each caller has a worker of its own"
give_up = time.monotonic() + 30
while threads() > before + 1:
    assert time.monotonic() < give_up, "a thread's workers end with it"
    time.sleep(0.01)

def call_until_stopped():
    while not stop.is_set():
        assert right()

stop = threading.Event()
with ThreadPoolExecutor(1) as pool:
    other = pool.submit(call_until_stopped)
    assert right()
    if not (child := os.fork()):
        os._exit(0 if right() and threads() == 2 else 1)
    stop.set()
other.result()
assert os.waitpid(child, 0)[1] == 0, "a child that is forked beside another caller gets workers of its own"
"""

# Each caller has operands of its own. Two calls overlap if both outputs are seen begun, and then both unfinished.
OVERLAPPING = """
import time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import tilescout as ts
from tilescout.measure.imports import skip_torch

skip_torch()
def call_until_stopped(kernel, inputs, expected, out):
    while not stopped:
        rounds[id(out)] = None
        out.fill(np.nan)
        rounds[id(out)] = object()
        kernel(**inputs, out=out)
        assert (np.abs(out - expected) <= 1e-3 * np.abs(expected).max()).all()

def unwritten(out):
    return np.isnan(out.reshape(-1)[::61])

def all_running(outs):
    before = dict(rounds)
    started = all(before.get(id(out)) and not unwritten(out).all() for out in outs)
    return started and all(unwritten(out).any() for out in outs) and rounds == before

for text, family in [
    ("matmul:m=512,n=512,k=384,const_b=1", "packed"),
    ("conv2d:n=4,ic=32,h=56,w=56,oc=32,kernel=3,pad=1", "winograd"),
    ("attention:batch=1,heads=8,q_len=384,kv_len=384,dim=32,causal=1", "fused"),
]:
    work, kernel = ts.workload(text), ts.build(text, threads=2, family=family)
    samples = [work.sample_inputs(seed=seed) for seed in range(3)]
    outs, rounds, stopped, overlaps = [np.empty(work.output.shape, "f") for _ in samples], {}, False, 0
    jobs = [(kernel, inputs, work.reference(inputs), out) for inputs, out in zip(samples, outs)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        callers, give_up = [pool.submit(call_until_stopped, *job) for job in jobs], time.monotonic() + 60
        while overlaps < 5 and time.monotonic() < give_up and not any(each.done() for each in callers):
            overlaps += all_running(outs[:2]) or all_running(outs[1:])
            time.sleep(0.002)
        stopped = True
    for caller in callers:
        caller.result()
    assert overlaps == 5, f"{text} ran in two callers at once {overlaps} times"
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
@pytest.mark.parametrize("script", [LIFETIME, OVERLAPPING], ids=["sleep, other callers and fork", "overlapping calls"])
def test_the_pool(script):
    environment = os.environ | {"TVM_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr
