"""Find, check and deploy fast matmul, convolution and attention schedules with Apache TVM.

The public interface is the names in `__all__`, here and in `tilescout.deploy`. Everything else is private.
"""

import importlib
from typing import Any

from tilescout.version import VERSION as __version__  # noqa: F401

# Names are imported on first use: a deploy script imports this package too, and must not pay for the compiler.
_HOMES = {
    "Error": "errors:Error",
    "ArchiveError": "errors:ArchiveError",
    "BuildError": "errors:BuildError",
    "LogError": "errors:LogError",
    "ModelError": "errors:ModelError",
    "OperandError": "errors:OperandError",
    "ScheduleError": "errors:ScheduleError",
    "TargetError": "errors:TargetError",
    "TuningError": "errors:TuningError",
    "WorkloadError": "errors:WorkloadError",
    "workload": "ops:parse",
    "matmul": "ops.constructors:matmul",
    "conv2d": "ops.constructors:conv2d",
    "conv2d_transpose": "ops.constructors:conv2d_transpose",
    "attention": "ops.constructors:attention",
    "target": "backends:resolve",
    "list_targets": "exploration.targets:list_targets",
    "Family": "space:Family",
    "register": "space:register",
    "tune": "exploration.tune:tune",
    "build": "search.build:build",
    "bench": "exploration.bench:bench",
    "explore": "exploration.explorer:explore",
    "compare": "exploration.compare:compare",
    "explain": "exploration.explain:explain",
    "records": "report.frames:records",
    "compile": "graph.compile:compile",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tilescout' has no attribute {name!r}")
    module, _, attribute = _HOMES[name].partition(":")
    value = globals()[name] = getattr(importlib.import_module(f"tilescout.{module}"), attribute)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
