"""Stock MetaSchedule at its best, for search_stock.py.

Its rules, evolutionary search, XGBoost model and runner are its own. It is spared the import of every tensor
intrinsic, its builders stay alive, it may lay constant operands out, and it times each kernel only briefly.
"""

import os
import sys
import tempfile
import time

import numpy as np
import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule
from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock
from tvm.support.popen_pool import PopenPoolExecutor, StatusKind


def without_layout_steps(module):
    return RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)


def random_arguments(shapes_and_types) -> list:
    generator = np.random.default_rng(0)
    return [tvm.runtime.tensor(generator.random(shape).astype(dtype)) for shape, dtype in shapes_and_types]


def as_call(module, target):
    """The scheduled module as a call on aligned tensors, with its weights already laid out."""
    module = without_layout_steps(module)
    main = tvm.compile(module, target).jit()["main"]
    forms = (each.ty for each in module["main"].params)
    arguments = random_arguments((tuple(map(int, form.shape)), str(form.dtype.dtype)) for form in forms)
    return lambda: main(*arguments)


@derived_object
class StockBuilder(meta_schedule.builder.PyBuilder):
    def __init__(self, workers: int) -> None:
        self.pool = PopenPoolExecutor(workers, timeout=30)

    def build(self, inputs):
        def build_one(job):
            module = RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(job[0])
            path = os.path.join(tempfile.mkdtemp(), "kernel.so")  # noqa: PTH118
            tvm.tirx.build(module, job[1]).export_library(path)
            return path

        results = self.pool.map_with_error_catching(build_one, [(each.mod, each.target) for each in inputs])
        result = meta_schedule.builder.BuilderResult
        return [
            result(each.value, None) if each.status == StatusKind.COMPLETE else result(None, str(each.value))
            for each in results
        ]


@derived_object
class Clock(meta_schedule.measure_callback.PyMeasureCallback):
    def __init__(self, points: list) -> None:
        self.points = points

    def apply(self, scheduler, task, candidates, built, results) -> None:
        times = [np.mean(list(map(float, each.run_secs))) for each in results if each.run_secs]
        self.points += [(time.time(), float(seconds)) for seconds in times]


def definition(work):
    """Stock's rules raise on tilescout's attention, which divides last, so they get the textbook's."""
    if work.op != "attention":
        return work.definition()
    q, k, v = (te.placeholder(each.shape, each.dtype, each.name) for each in work.inputs)
    square, rows = (*q.shape[:3], work.kv_len), q.shape[:3]
    d, (j1, j2, j3) = te.reduce_axis((0, work.dim)), (te.reduce_axis((0, work.kv_len)) for _ in range(3))
    products = te.compute(square, lambda b, h, i, j: te.sum(q[b, h, i, d] * k[b, h, j, d], d), "products")

    def score(b, h, i, j):
        scaled = products[b, h, i, j] * work.scale
        return tvm.tirx.Select(j <= i + work.kv_len - work.q_len, scaled, -1e30) if work.causal else scaled

    scores = te.compute(square, score, "scores")
    peak = te.compute(rows, lambda b, h, i: te.max(scores[b, h, i, j1], j1), "peak")
    powers = te.compute(square, lambda b, h, i, j: te.exp(scores[b, h, i, j] - peak[b, h, i]), "powers")
    total = te.compute(rows, lambda b, h, i: te.sum(powers[b, h, i, j2], j2), "total")
    weights = te.compute(square, lambda b, h, i, j: powers[b, h, i, j] / total[b, h, i], "weights")
    out = te.compute(work.output.shape, lambda b, h, i, e: te.sum(weights[b, h, i, j3] * v[b, h, j3, e], j3), "out")
    return te.create_prim_func([q, k, v, out])


def tune(work, target, trials: int):
    """The best scheduled module, and the moment and the time of each trial that ran."""
    constants = [index for index, operand in enumerate(work.inputs) if operand.constant and len(operand.shape) > 1]
    module = tvm.IRModule({"main": definition(work).with_attr("layout_free_buffers", constants)})
    # TuneContext imports this for int8 and tensor-core rules, which float32 on a CPU does not use.
    sys.modules["tvm.s_tir.tensor_intrin"] = type(sys)("tensor_intrin")
    rules = meta_schedule.space_generator.PostOrderApply(sch_rules="llvm", postprocs="llvm", mutator_probs="llvm")
    machine, cores = target.tvm_target(), len(os.sched_getaffinity(0))
    context = meta_schedule.TuneContext(
        module, target=machine, space_generator=rules, search_strategy="evolutionary", rand_state=1, num_threads=cores
    )

    def allocate(device, arguments, repeat):
        generator = np.random.default_rng(0)
        return [[tvm.runtime.tensor(generator.random(shape).astype(dtype)) for _, dtype, shape in arguments]]

    brief = meta_schedule.runner.EvaluatorConfig(number=1, repeat=1, min_repeat_ms=20)
    points = []
    with tempfile.TemporaryDirectory() as folder:
        database = meta_schedule.tune_tasks(
            tasks=[context],
            task_weights=[1.0],
            work_dir=folder,
            max_trials_global=trials,
            num_trials_per_iter=min(trials, 64),
            builder=StockBuilder(cores),
            runner=meta_schedule.runner.LocalRunner(evaluator_config=brief, f_alloc_argument=allocate),
            measure_callbacks=[Clock(points), *meta_schedule.measure_callback.MeasureCallback.create("default")],
        )
        return database.query_ir_module(module, machine, "main"), points
