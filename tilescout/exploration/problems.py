"""What a user asks chips to run: a workload, a job or a model."""

import math
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilescout.backends.backend import PlanOptions
from tilescout.backends.npu.planning.evaluation import Problem
from tilescout.backends.npu.planning.network import read_network
from tilescout.backends.npu.planning.parallel.split import Goal
from tilescout.errors import Error, WorkloadError
from tilescout.exploration.models import is_model
from tilescout.ops import Workload
from tilescout.ops.functions.function import as_workload
from tilescout.ops.functions.signature import is_definition
from tilescout.search.job_files import JobSpec, is_file, read_job


def read_problem(given: Any, shapes: Mapping[str, Any] | None, options: PlanOptions) -> Problem:
    given = os.fspath(given) if isinstance(given, os.PathLike) else given
    if is_model(given):
        goal, network = Goal.read(options.objective, options.split), read_network(given, shapes, options.state)
        return Problem(network.name, network, options.dtype, goal=goal)
    if shapes or options.dtype:
        raise Error("Shapes and dtype are for an ONNX model. A workload has them in its fields.")
    if options != PlanOptions():
        raise Error("State, an objective and a split are for an ONNX model.")
    if isinstance(given, Mapping):
        counts = list(given.items())
    else:
        listed = isinstance(given, list | tuple) and not is_definition(given)
        counts = [(each, 1) for each in (given if listed else [given])]
    job = JobSpec()
    for each, count in counts:
        if not (isinstance(count, numbers.Real) and 0 < float(count) < math.inf):
            raise WorkloadError(f"A job gives each workload how often it runs, above 0, and not {repr(count)[:40]}.")
        for work, weight in _weights(each).items():
            job.add(work, weight * float(count))
    if not job.weights:
        raise WorkloadError("The job has no workloads.")
    name = str(next(iter(job.weights))) if list(job.weights.values()) == [1] else f"{len(job.weights)} workloads"
    return Problem(Path(given).name if isinstance(given, str) and is_file(given) else name, job.weights)


def _weights(given: Any) -> dict[Workload, float]:
    return read_job([os.fspath(given)]).weights if isinstance(given, str | os.PathLike) else {as_workload(given): 1.0}
