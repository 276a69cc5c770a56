"""Join CPU programs into one module, with each routine's steps inlined in one function."""

from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tilescout.backends.cpu.target import Cpu
from tilescout.backends.cpu.toolchain import flattened
from tilescout.ir.builder import sequence
from tilescout.ir.routine import Routine, Step
from tilescout.schedules.cpu.writer import FLAT, Writer, parameter_buffer


def link(routines: Mapping[str, Routine], target: Cpu) -> Any:
    functions = {name: _as_it_is(routine) or _inlined(routine, target) for name, routine in routines.items()}
    return tvm.IRModule({name: each.with_attr("global_symbol", name) for name, each in functions.items()})


def _as_it_is(routine: Routine) -> Any:
    """The function of a lone step that takes each of the routine's parameters once, in any order."""
    if len(routine.steps) != 1:
        return None
    function, arguments = routine.steps[0].module[routine.steps[0].entry], routine.steps[0].arguments.values()
    taken = {each.name: own for each, own in zip(arguments, function.params, strict=True)}
    if len(taken) != len(arguments) or taken.keys() != {each.name for each in routine.parameters}:
        return None
    # A Writer's function takes only the addresses of its parameters, so they may have any shape.
    reshaped = {
        taken[each.name]: parameter_buffer(each)
        for each in routine.parameters
        if _shape(taken[each.name]) != each.shape
    }
    if reshaped and FLAT not in function.attrs:
        return None
    parameters = [reshaped.get(own := taken[each.name], own) for each in routine.parameters]
    return tirx.PrimFunc(parameters, _replaced(function.body, reshaped), attrs=function.attrs)


def _inlined(routine: Routine, target: Cpu) -> Any:
    writer = Writer()
    arrays = {each.name: writer.parameter(each) for each in routine.parameters}
    arrays |= {each.name: writer.scratch("intermediate", each.size, each.dtype) for each in routine.scratch}
    for number, step in enumerate(routine.steps):
        # LLVM takes two buffers of one function for separate memory, so each step is compiled as its own function.
        with writer.annotated("compute_scope", tvm.ir.StringImm(f"{step.entry}_{number}")):
            writer.emit(_body(step, {name: array.pointer for name, array in arrays.items()}, target))
    # TVM leaves LLVM's debug location in the inner function until the next statement, and LLVM refuses a return there.
    writer.emit(tirx.Bind(tirx.Var("end", "int32"), tirx.const(0, "int32")))
    return writer.function("main")


def _body(step: Step, pointers: Mapping[str, Any], target: Cpu) -> Any:
    """A step's statements, after declaring its parameters as flat views of the routine's memory."""
    function = flattened(step.module[step.entry], target.tvm_target())
    views, declarations = {}, []
    for own, memory in zip(function.params, step.arguments.values(), strict=True):
        shape = own.ty.shape if len(own.ty.shape) == 1 else (memory.size,)
        options = {"data_alignment": own.ty.data_alignment, "layout": None}
        views[own] = tirx.decl_buffer(shape, str(own.ty.dtype.dtype), own.name, **options)
        declarations.append(tirx.DeclBuffer(views[own], data=pointers[memory.name]))
    return sequence([*declarations, _replaced(function.body, views)])


def _replaced(body: Any, buffers: Mapping[Any, Any]) -> Any:
    return (
        tvm_ffi.structural_map(body, [(tvm.ir.Var, lambda variable: buffers.get(variable, variable))])
        if buffers
        else body
    )


def _shape(buffer: Any) -> tuple[int, ...]:
    return tuple(map(int, buffer.ty.shape))
