"""An ordinary module whose loops are bound to threads, as kernels and a plan, through TVM's own lowering."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tvm
from tvm import tirx

from tilescout.deploy.cuda.launch_plan import Launch, LaunchPlan
from tilescout.errors import BuildError
from tilescout.ir.dtypes import numpy_type

_HOST_PASSES = ["tirx.MakePackedAPI", "tirx.BF16StorageLegalize", "tirx.FP8StorageLegalize"]
_UNBOUND = "A GPU schedule must bind its outer loops to blockIdx and threadIdx"


def lower(module: Any, target: Any, names: Mapping[str, Sequence[str]]) -> tuple[Any, LaunchPlan]:
    """Each function becomes a stage. Its parameters get the `names` listed for it, or else "0", "1" and so on."""
    pipeline, _, finish_kernels = tirx.get_tir_pipeline("default")
    try:
        # The plan takes the place of TVM's host code.
        with target, tvm.transform.PassContext(disabled_pass=_HOST_PASSES):
            lowered = pipeline(tirx.transform.BindTarget(target)(module))
    except RuntimeError as error:
        if "Memory verification failed" in str(error):
            raise BuildError(f"{_UNBOUND}: this one touches memory from the host.") from None
        raise
    stages, prepared = {}, {}
    workspaces: dict[str, int] = {}
    for stage in sorted(variable.name_hint for variable in module.functions):
        function = lowered[stage]
        parameters = list(function.params)
        memories = dict(zip(parameters, names.get(stage) or map(str, range(len(parameters))), strict=True))
        stages[stage] = tuple(_launches(function.body, stage, memories, workspaces))
        if stage.startswith("prepare_"):
            form = module[stage].params[1].ty
            prepared[stage.removeprefix("prepare_")] = (tuple(map(int, form.shape)), str(form.dtype.dtype))
    kernels = tirx.transform.Filter(lambda each: "tirx.kernel_launch_params" in each.attrs)(lowered)
    return finish_kernels()(tirx.transform.BF16StorageLegalize()(kernels)), LaunchPlan(stages, workspaces, prepared)


def _launches(statement: Any, stage: str, memories: dict[Any, str], workspaces: dict[str, int]) -> Iterator[Launch]:
    if isinstance(statement, tirx.SeqStmt):
        for each in statement.seq:
            yield from _launches(each, stage, memories, workspaces)
    elif isinstance(statement, tirx.AttrStmt):
        yield from _launches(statement.body, stage, memories, workspaces)
    elif isinstance(statement, tirx.DeclBuffer):
        memories[statement.buffer] = _memory(statement.data, memories)
    elif isinstance(statement, tirx.AllocBuffer):
        form, name = statement.buffer.ty, f"{stage} {len(workspaces)}"
        memories[statement.buffer] = name
        workspaces[name] = math.prod(map(int, form.shape)) * numpy_type(str(form.dtype.dtype)).itemsize
    elif not isinstance(statement, tirx.Evaluate):
        raise BuildError(f"{_UNBOUND}: this one leaves a {type(statement).__name__} to the host.")
    elif isinstance(call := statement.value, tvm.ir.Call) and call.op.name.endswith("call_ffi_kernel"):
        (kernel, *values), tags = call.args, list(call.attrs.launch_params)
        sizes = dict(zip(tags, map(int, values[-len(tags) :]), strict=True))
        grid, block = (tuple(sizes.get(f"{kind}.{axis}", 1) for axis in "xyz") for kind in ("blockIdx", "threadIdx"))
        arguments = tuple(_memory(each, memories) for each in values[: -len(tags)])
        yield Launch(kernel.value, grid, block, arguments, sizes.get("tirx.use_dyn_shared_memory", 0))


def _memory(pointer: Any, memories: dict[Any, str]) -> str:
    while isinstance(pointer, tvm.ir.Call):
        pointer = pointer.args[0]
    if pointer not in memories:
        raise BuildError(f"A kernel takes {pointer}, which is no array. Shapes must be static.")
    return memories[pointer]
