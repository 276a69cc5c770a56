"""tilescout's kernels in a stock Relax build."""

import contextlib
import tempfile
import warnings
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from tilescout import backends
from tilescout.backends import Target, backend_of
from tilescout.deploy.kernel import Kernel
from tilescout.errors import BuildError, ScheduleError, TargetError, TuningError, WorkloadError
from tilescout.logs.store import Folder, Store
from tilescout.measure.worker import describe
from tilescout.ops import Workload
from tilescout.ops.functions.function import Function, as_workload
from tilescout.relax.fusion import CALL_TIR, OPAQUE, SCHEDULED, fused
from tilescout.search.build import Choice, choose

__all__ = ["ApplySchedules"]

# An error that passes through TVM keeps its class only if TVM knows it.
for _kind in (TargetError, TuningError):
    tvm_ffi.register_error(_kind.__name__, _kind)


@tvm.transform.module_pass(opt_level=0, name="tilescout.ApplySchedules")
class ApplySchedules:
    """A pass that replaces a Relax module's calls of TensorIR functions by checked kernels. Apply it after LegalizeOps.

    Parameters
    ----------
    target : str, Target or tvm.target.Target
        A CPU or a GPU, such as "cpu" or "cuda".
    logs : path, optional
        The folder of tuning logs. By default $TILESCOUT_LOGS, or else ./tilescout_logs.
    threads : int, optional
        How many CPU threads the kernels use. By default, every CPU that the process may use.
    require : str, optional
        The least trusted origin that will do, as in `build`. Anything less raises TuningError.
    fuse : bool
        First group the calls with Relax's FuseOps and FuseTIR, so that a bias or an activation is part of its matmul,
        and make each attention one call.

    Attributes
    ----------
    kernels : dict
        For the last module, the Kernel that serves each function, by the function's name.
    workloads : dict
        What to give `tune` for each of those.
    left : dict
        Why each other function stays TensorIR.
    """

    def __init__(
        self,
        target: Any = "cpu",
        logs: Folder = None,
        *,
        threads: int | None = None,
        require: str | None = None,
        fuse: bool = True,
    ) -> None:
        self._target, self._store, self._require = backends.resolve(target, threads), Store(logs), require
        if self._target.modelled:
            raise TargetError(f"Relax cannot run {self._target}, which is modelled. Give a CPU or a GPU.")
        self._fuse = fuse
        self.kernels: dict[str, Kernel] = {}
        self.workloads: dict[str, Workload] = {}
        self.left: dict[str, str] = {}

    def transform_module(self, module: Any, context: Any) -> Any:
        if not any(isinstance(each, tirx.PrimFunc) for each in module.functions.values()):
            warnings.warn("The module has no TensorIR function to schedule. Apply LegalizeOps first.", stacklevel=2)
        # A weight that is transposed or cast first becomes a constant itself.
        module = relax.transform.FoldConstant()(module)
        module = fused(module) if self._fuse else module
        # The kernels are compiled as they are everywhere else, whatever options the caller's passes run under.
        with tvm.transform.PassContext():
            rewriter = _Rewriter(module, self._target, self._store, self._require)
            module = rewriter.rewritten()
        self.kernels = {each.name: each.kernel for each in rewriter.served}
        self.workloads = {each.name: each.choice.space.work for each in rewriter.served}
        self.left = rewriter.left
        return module


class _Served:
    """A kernel, and the packed function that the module calls it by."""

    def __init__(self, name: str, symbol: str, choice: Choice) -> None:
        self.name, self.symbol, self.choice, self.kernel = name, symbol, choice, choice.kernel()


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    def __init__(self, module: Any, target: Target, store: Store, require: str | None) -> None:
        super().__init__(module)
        self._module, self._target, self._store, self._require = module, target, store, require
        self._linked = list((module.attrs or {}).get("external_mods", ()))
        # By the function's name and the positions of its constant arguments.
        self._found: dict[tuple[str, tuple[int, ...]], _Served | None] = {}
        self._laid_out: dict[tuple[Any, str, int], Any] = {}
        self.left: dict[str, str] = {}

    @property
    def served(self) -> list[_Served]:
        return list(filter(None, self._found.values()))

    def rewritten(self) -> Any:
        for name, function in self._module.functions_items():
            if isinstance(function, relax.Function):
                self.builder_.update_func(name, self.visit_expr(function))
        module = self.builder_.get()
        for name, function in module.functions_items():
            if isinstance(function, tirx.PrimFunc) and name.name_hint in self.left:
                module[name] = _fallback(function, self._target)
        if not self.served:
            return module
        choices = {each.symbol: each.choice for each in self.served}
        libraries = map(_static_library, backend_of(self._target).objects(choices, self._target))
        return relax.transform.DeadCodeElimination()(module).with_attr("external_mods", [*self._linked, *libraries])

    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        if not call.args or not isinstance(name := call.args[0], tvm.ir.GlobalVar):
            return call
        if not isinstance(self._module[name], tirx.PrimFunc):
            return call
        if not call.op.same_as(CALL_TIR) or len(call.args) > 2:
            self.left[name.name_hint] = "It is not called by a plain call_tir."
            return call
        arguments = list(call.args[1].fields)
        constants = tuple(at for at, each in enumerate(arguments) if isinstance(each, tvm.ir.GenericConst))
        # Only the target itself can lay a weight out.
        key = name.name_hint, constants if self._target.runnable else ()
        if key not in self._found:
            self._found[key] = self._serve(*key, len(arguments))
        if (served := self._found[key]) is None:
            return call
        operands = [self._operand(served, position, each) for position, each in enumerate(arguments)]
        result = call.ty_args[0]
        return relax.call_dps_packed(served.symbol, operands, list(getattr(result, "fields", [result])))

    def _serve(self, name: str, constants: tuple[int, ...], inputs: int) -> _Served | None:
        try:
            choice = self._choose(_workloads(self._module[name], constants, inputs))
        except (WorkloadError, ScheduleError, BuildError) as reason:
            self.left[name] = str(reason)
            return None
        # A function that is called with other constants too gets a kernel for each set.
        earlier = sum(other == name and each is not None for (other, _), each in self._found.items())
        symbol = f"tilescout{len(self._linked)}_kernel{len(self.served)}"
        return _Served(f"{name}#{earlier + 1}" if earlier else name, symbol, choice)

    def _choose(self, options: list[Workload]) -> Choice:
        """A function that was tuned without its constants counts as tuned."""
        for work in options if len(options) > 1 else ():
            with contextlib.suppress(TuningError):
                return choose(work, self._target, self._store, "tuned")
        return choose(options[0], self._target, self._store, self._require)

    def _operand(self, served: _Served, position: int, argument: Any) -> Any:
        """The argument in the form that the kernel takes: folded if it is a constant, else laid out at each call."""
        artifact = served.choice.artifact
        operand = artifact.inputs[position]
        form = next((each for each in artifact.prepared if each.name == operand.name), None)
        if form is None:
            return argument
        if not (isinstance(argument, tvm.ir.GenericConst) and self._target.runnable):
            call = f"{served.symbol}_prepare{position}", [argument], relax.TensorType(form.shape, form.dtype)
            return self.builder_.emit(relax.call_dps_packed(*call))
        if (key := (argument, served.symbol, position)) not in self._laid_out:
            self._laid_out[key] = relax.const(served.kernel._packed(argument.value.numpy(), operand), form.dtype)
        return self._laid_out[key]


def _workloads(function: Any, constants: tuple[int, ...], inputs: int) -> list[Workload]:
    """The function with its constants, and then without. Raises WorkloadError if it is better left alone."""
    if function.attrs.get(SCHEDULED):
        raise WorkloadError("It is scheduled already.")
    if relax.analysis.has_reshape_pattern(function):
        raise WorkloadError("It is a reshape, which Relax makes a view.")
    plain = as_workload(function)
    order = [[parameter.name for parameter in each.params] for each in (function, plain.definition())]
    if len(plain.inputs) != inputs or order[0] != order[1]:
        raise WorkloadError("It writes an input, or does not write an output.")
    work = as_workload(function, constants=[plain.inputs[position].name for position in constants])
    assert isinstance(work, Function)
    if not any(part.workload for part in work.parts):
        raise WorkloadError("; ".join(part.reason for part in work.parts) or "Nothing in it is recognised.")
    return [work, plain] if constants else [work]


def _fallback(function: Any, target: Target) -> Any:
    if function.attrs.get(SCHEDULED):
        return function
    try:
        scheduled = backend_of(target).schedule_function(function, target)
    except Exception as error:  # TVM's errors share no narrower base
        warnings.warn(f"A function is left to Relax's own pipeline: {describe(error)}", stacklevel=2)
        return function
    symbol = function.attrs.get("global_symbol")
    scheduled = scheduled.with_attr("global_symbol", symbol) if symbol else scheduled.without_attr("global_symbol")
    return scheduled.with_attr({SCHEDULED: True, "op_pattern": OPAQUE})


def _static_library(code: bytes) -> Any:
    with tempfile.TemporaryDirectory(prefix="tilescout-") as folder:
        path = Path(folder, "kernels.o")
        path.write_bytes(code)
        return tvm.runtime.load_static_library(str(path), [])
