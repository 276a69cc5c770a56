"""Join CUDA programs into one module, whose launch plan has a stage for each routine."""

from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi

from tilescout.backends.cuda.lowering import lower
from tilescout.backends.cuda.target import Cuda
from tilescout.deploy.cuda import launch_plan
from tilescout.deploy.cuda.launch_plan import LaunchPlan
from tilescout.ir.operand import Operand
from tilescout.ir.routine import Routine, Step
from tilescout.schedules.cuda.common.writer import PLAN


def link(routines: Mapping[str, Routine], target: Cuda) -> Any:
    forms = {routine.parameters[0].name: routine.parameters[1] for name, routine in routines.items() if name != "main"}
    whole = LaunchPlan({}, prepared={name: (form.shape, form.dtype) for name, form in forms.items()})
    renamed = {form.name: f"{name}_prepared" for name, form in forms.items()}
    modules = list({id(step.module): None for routine in routines.values() for step in routine.steps})
    functions = {}
    for stage, routine in routines.items():
        whole.workspaces.update({each.name: each.bytes for each in routine.scratch})
        launches = []
        for step in routine.steps:
            suffix = f"_{modules.index(id(step.module)) + 1}" if len(modules) > 1 else ""
            kernels, plan = _planned(step, target)
            names = {name: f"{name}{suffix} workspace" for name in plan.workspaces}
            whole.workspaces.update({names[name]: size for name, size in plan.workspaces.items()})
            names |= {name: renamed.get(memory.name, memory.name) for name, memory in step.arguments.items()}
            for launch in plan.stages[step.entry]:
                kernel = launch.kernel + suffix
                functions[kernel] = kernels[launch.kernel].with_attr("global_symbol", kernel)
                launches.append(launch_plan.renamed(launch, kernel, names))
        whole.stages[stage] = tuple(launches)
    return tvm.IRModule(functions, attrs={PLAN: whole.to_text()})


def laid_out(module: Any) -> dict[str, Operand]:
    forms = LaunchPlan.from_text(module.attrs[PLAN]).prepared if is_written(module) else {}
    return {name: Operand(name, shape, dtype, True) for name, (shape, dtype) in forms.items()}


def preparation(module: Any) -> Any:
    plan = LaunchPlan.from_text(module.attrs[PLAN])
    launches = (each for name, stage in plan.stages.items() if name != "main" for each in stage)
    return plan.prepared, [tvm_ffi.structural_hash(module[each.kernel]) for each in launches]


def is_written(module: Any) -> bool:
    return module.attrs is not None and PLAN in module.attrs


def _planned(step: Step, target: Cuda) -> tuple[Any, LaunchPlan]:
    if is_written(step.module):
        return step.module, LaunchPlan.from_text(step.module.attrs[PLAN])
    alone = tvm.IRModule({step.entry: step.module[step.entry]})
    return lower(alone, target.tvm_target(), {step.entry: tuple(step.arguments)})
