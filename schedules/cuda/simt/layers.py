"""The GPU's kernels for the light layers of a model, and dlight's schedule for any other TensorIR."""

from collections.abc import Callable
from typing import Any

import tvm

from tilescout.backends.cuda.target import Cuda
from tilescout.deploy.cuda.launch_plan import LaunchPlan
from tilescout.family import Program
from tilescout.ops import layers
from tilescout.schedules.cuda.common.writer import PLAN, Call
from tilescout.schedules.cuda.simt import layer_kernels

_WRITERS: dict[type, Callable[..., None]] = {
    layers.Elementwise: layer_kernels.write_elementwise,
    layers.Concat: layer_kernels.write_concat,
    layers.Gather: layer_kernels.write_gather,
    layers.Scatter: layer_kernels.write_scatter,
    layers.LayerNorm: layer_kernels.write_layer_norm,
    layers.Softmax: layer_kernels.write_softmax,
    layers.Reduce: layer_kernels.write_reduce,
    layers.Extremes: layer_kernels.write_extremes,
    layers.Pool: layer_kernels.write_pool,
}


def layer_program(named: dict[str, layers.Layer], target: Cuda) -> Program:
    """A stage of each name."""
    functions: dict[str, Any] = {}
    whole = LaunchPlan({})
    for name, layer in named.items():
        signature: Any = layers.Signature(layer.operands)
        call = Call(signature)
        _WRITERS[type(layer)](call, name, layer)
        module = call.program().module
        plan = LaunchPlan.from_text(module.attrs[PLAN])
        functions |= {symbol.name_hint: function for symbol, function in module.functions.items()}
        whole.stages[name] = plan.stages["main"]
        whole.workspaces.update(plan.workspaces)
    return Program(tvm.IRModule(functions, attrs={PLAN: whole.to_text()}))


def schedule_function(function: Any, target: Cuda) -> Any:
    from tvm.s_tir import dlight

    rules = dlight.ApplyDefaultSchedule(dlight.gpu.GeneralReduction(), dlight.gpu.Fallback())
    with target.tvm_target():
        return rules(tvm.IRModule({"main": function}))["main"]
