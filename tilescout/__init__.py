"""Find, check and deploy fast matmul, convolution and attention schedules with Apache TVM.

The public interface is the names in `__all__`, here and in `tilescout.deploy`. Everything else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tilescout import version as _version
from tilescout.version import VERSION

__version__ = VERSION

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
    "workload": "ops.functions.function:as_workload",
    "matmul": "ops.constructors:matmul",
    "conv2d": "ops.constructors:conv2d",
    "conv2d_transpose": "ops.constructors:conv2d_transpose",
    "attention": "ops.constructors:attention",
    "rms_norm": "ops.constructors:rms_norm",
    "layer_norm": "ops.constructors:layer_norm",
    "softmax": "ops.constructors:softmax",
    "target": "backends:resolve",
    "list_targets": "exploration.targets:list_targets",
    "Family": "family:Family",
    "register": "family:register",
    "tune": "exploration.tune:tune",
    "build": "search.build:build",
    "bench": "exploration.bench:bench",
    "explore": "exploration.explorer:explore",
    "compare": "exploration.compare:compare",
    "baseline": "peers.own:baseline",
    "explain": "exploration.explain:explain",
    "sweep_targets": "exploration.sweep_targets:sweep_targets",
    "records": "report.frames:records",
    "compile": "graph.compile:compile",
    "quantize": "exploration.quantisation.quantize:quantize",
}

# Editors and type checkers read this branch alone, so a misspelt name is an error. A test holds it to the table.
if TYPE_CHECKING:
    from tilescout.backends import resolve as _target
    from tilescout.errors import ArchiveError as ArchiveError
    from tilescout.errors import BuildError as BuildError
    from tilescout.errors import Error as Error
    from tilescout.errors import LogError as LogError
    from tilescout.errors import ModelError as ModelError
    from tilescout.errors import OperandError as OperandError
    from tilescout.errors import ScheduleError as ScheduleError
    from tilescout.errors import TargetError as TargetError
    from tilescout.errors import TuningError as TuningError
    from tilescout.errors import WorkloadError as WorkloadError
    from tilescout.exploration.bench import bench as bench
    from tilescout.exploration.compare import compare as compare
    from tilescout.exploration.explain import explain as explain
    from tilescout.exploration.explorer import explore as explore
    from tilescout.exploration.quantisation.quantize import quantize as quantize
    from tilescout.exploration.sweep_targets import sweep_targets as sweep_targets
    from tilescout.exploration.targets import list_targets as list_targets
    from tilescout.exploration.tune import tune as tune
    from tilescout.family import Family as Family
    from tilescout.family import register as register
    from tilescout.graph.compile import compile as compile
    from tilescout.ops.constructors import attention as attention
    from tilescout.ops.constructors import conv2d as conv2d
    from tilescout.ops.constructors import conv2d_transpose as conv2d_transpose
    from tilescout.ops.constructors import layer_norm as layer_norm
    from tilescout.ops.constructors import matmul as matmul
    from tilescout.ops.constructors import rms_norm as rms_norm
    from tilescout.ops.constructors import softmax as softmax
    from tilescout.ops.functions.function import as_workload as _workload
    from tilescout.peers.own import baseline as baseline
    from tilescout.report.frames import records as records
    from tilescout.search.build import build as build

    workload = _workload
    target = _target
else:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'tilescout' has no attribute {name!r}")
        module, _, attribute = _HOMES[name].partition(":")
        if _version.DEPLOY_ONLY and module != "errors":
            raise ImportError(_version.full_install_message(f"tilescout.{name}"))
        value = globals()[name] = getattr(importlib.import_module(f"tilescout.{module}"), attribute)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
