"""A user's family whose knob chooses how it goes wrong. Workers import it from the tests' folder."""

import os
import time

import tvm
from tvm import te

import tilescout as ts

FAULTS = ("none", "wrong", "unwritten", "crash", "hang", "raise", "exit", "stall")
SMALL = "matmul:m=8,n=16,k=8"


def program(work, fault):
    if fault == "raise":
        raise ValueError("no such loop")
    if fault == "exit":
        os._exit(3)
    if fault == "stall":
        time.sleep(3600)
    a, b = te.placeholder((work.m, work.k), name="a"), te.placeholder((work.k, work.n), name="b")
    term = te.reduce_axis((0, work.k - (fault == "wrong")))
    if fault in ("none", "wrong"):
        out = te.compute((work.m, work.n), lambda i, j: te.sum(a[i, term] * b[term, j], term))
    else:
        name, argument = {"unwritten": ("abs", 0), "crash": ("raise", 11), "hang": ("sleep", 3600)}[fault]
        out = te.extern((work.m, work.n), [a, b], lambda *_: tvm.tirx.call_extern("int32", name, argument))
    return te.create_prim_func([a, b, out])


def register_faulty(*faults):
    @ts.register
    class Faulty(ts.Family):
        name, op, target = "faulty", "matmul", "cpu"

        def knobs(self, work, target):
            return {"fault": faults}

        def schedule(self, work, target, knobs):
            return program(work, knobs["fault"])
