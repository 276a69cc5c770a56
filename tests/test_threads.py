import os
import subprocess
import sys

import pytest

SCRIPT = """
import gc, os, threading, time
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

caller = threading.Thread(target=right)
caller.start()
caller.join()
give_up = time.monotonic() + 30
while threads() > before + 1:
    assert time.monotonic() < give_up, "a thread's workers end with it"
    time.sleep(0.01)

if not (child := os.fork()):
    os._exit(0 if right() and threads() == 2 else 1)
assert os.waitpid(child, 0)[1] == 0, "a forked child gets workers of its own"
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_the_pool_through_sleep_other_callers_and_fork():
    environment = os.environ | {"TVM_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr
