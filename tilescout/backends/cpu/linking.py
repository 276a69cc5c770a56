"""Join CPU programs into one module, with each routine's steps inlined in one function."""

from collections.abc import Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tilescout.backends.cpu.target import Cpu
from tilescout.backends.cpu.toolchain import flattened
from tilescout.ir.builder import Condition, sequence
from tilescout.ir.operand import Operand
from tilescout.ir.routine import Routine, Step
from tilescout.ir.sizes import Symbol, computed, with_variables
from tilescout.ops import Workload
from tilescout.schedules.cpu.writer import FLAT, Writer, parameter_buffer


def link(routines: Mapping[str, Routine], target: Cpu) -> Any:
    functions = {name: _as_it_is(routine) or _inlined(routine, target) for name, routine in routines.items()}
    return tvm.IRModule({name: each.with_attr("global_symbol", name) for name, each in functions.items()})


def join_bands(work: Workload, bands: Sequence[tuple[Condition, Any]]) -> Any:
    """See `Backend.join_bands`. `main` takes one more array, with an int64 for each of the workload's symbols."""
    last, writer = bands[-1][1], Writer()
    parameters, table = list(last["main"].params), writer.parameter(Operand("sizes", (len(work.symbols),), "int64"))
    places = {each.name: place for place, each in enumerate(work.symbols)}

    def value_of(symbol: Symbol) -> Any:
        # Callers check the range. The bounds are for the compiler, which can then drop tests and divide by shifting.
        return tirx.max(tirx.min(table.load(places[symbol.name]).astype("int32"), symbol.highest), symbol.lowest)

    def with_sizes(statement: Any) -> Any:
        statement, sizes = with_variables(statement)
        return sequence(
            [*(tirx.Bind(variable, computed(size, value_of)) for variable, size in sizes.items()), statement]
        )

    def branches(number: int) -> Any:
        condition, function = bands[number][0], bands[number][1]["main"]
        body = with_sizes(_replaced(function.body, dict(zip(function.params, parameters, strict=True))))
        if len(bands) > 1:
            # A function for each band keeps LLVM quick, and its registers for itself.
            body = sequence(
                [tirx.AttrStmt(0, "compute_scope", tvm.ir.StringImm(f"band_{number}"), body), end_of_scope()]
            )
        return body if condition is True else tirx.IfThenElse(condition, body, branches(number + 1))

    writer.emit(with_sizes(branches(0)))
    writer.emit(end_of_scope())
    joined = writer.function("main")
    main = tirx.PrimFunc([*parameters, *joined.params], joined.body, attrs=joined.attrs)
    return tvm.IRModule({name.name_hint: each for name, each in last.functions.items()} | {"main": main})


def end_of_scope() -> Any:
    """TVM leaves LLVM's debug location in an inner function until the next statement, where a return is refused."""
    return tirx.Bind(tirx.Var("end", "int32"), tirx.const(0, "int32"))


def _as_it_is(routine: Routine) -> Any:
    """The function of a lone step that takes each of the routine's parameters once, in any order."""
    if len(routine.steps) != 1 or routine.bundles:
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
    pointers = {name: array.pointer for name, array in arrays.items()}
    for bundle in routine.bundles:
        for form, start in zip(bundle.forms, bundle.starts, strict=False):
            address = arrays[bundle.name].address(start)
            if form.name in arrays:
                size = tirx.const(form.bytes, "int64")
                writer.evaluate(tirx.call_extern("handle", "memcpy", address, pointers[form.name], size))
            else:
                pointers[form.name] = address
    for number, step in enumerate(routine.steps):
        # LLVM takes two buffers of one function for separate memory, so each step is compiled as its own function.
        with writer.annotated("compute_scope", tvm.ir.StringImm(f"{step.entry}_{number}")):
            writer.emit(inlined_body(step, pointers, target))
    writer.emit(end_of_scope())
    return writer.function("main")


def inlined_body(step: Step, pointers: Mapping[str, Any], target: Cpu) -> Any:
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
