"""Group a legalised module's calls as the kernels fuse them."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import tvm
from tvm import relax, tirx

from tilescout.errors import WorkloadError
from tilescout.ops import Attention, Workload
from tilescout.ops.contraction import Contraction
from tilescout.ops.functions.function import Function, as_workload

CALL_TIR = tvm.ir.Op.get("relax.call_tir")
SCHEDULED = "tirx.is_scheduled"
# FuseOps leaves a function of this pattern alone.
OPAQUE = 8
# No softmax, however it is spelt, puts more calls in a row between its two products.
_MOST_STEPS = 12


def fused(module: Any) -> Any:
    """Relax's own groups, and then each attention as one. A function that is scheduled already keeps to itself."""
    module = module.clone()
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc) and function.attrs.get(SCHEDULED):
            module[name] = function.with_attr("op_pattern", OPAQUE)
    names = ("ConvertToDataflow", "AnnotateTIROpPattern", "FuseOps", "FuseTIR")
    module = tvm.transform.Sequential([getattr(relax.transform, name)() for name in names])(module)
    return _AttentionJoiner(module).joined()


def _parts(function: Any) -> list[Workload | None]:
    if function.attrs.get(SCHEDULED):
        return [None]
    try:
        work = as_workload(function)
    except WorkloadError:
        return [None]
    assert isinstance(work, Function)
    return [part.workload for part in work.parts]


@relax.expr_functor.mutator
class _AttentionJoiner(relax.PyExprMutator):
    """FuseOps never joins two products, so it leaves the scores in memory."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._module = module
        self._parts = functools.cache(lambda name: _parts(module[name]))
        # By the variable that each one binds: the calls of the function at hand, and what takes the place of some.
        self._calls: dict[Any, Any] = {}
        self._joined: dict[Any, Any] = {}
        self._users: dict[Any, set[Any]] = {}

    def joined(self) -> Any:
        for name, function in self._module.functions_items():
            if isinstance(function, relax.Function):
                self._read(function)
                if self._joined:
                    self.builder_.update_func(name, relax.analysis.remove_all_unused(self.visit_expr(function)))
        return self.builder_.get()

    def visit_call_(self, call: Any) -> Any:
        return self.visit_expr_post_order(self._joined.get(call, call))

    def _read(self, function: Any) -> None:
        values = {each.var: each.value for block in function.body.blocks for each in block.bindings}
        self._calls = {variable: value for variable, value in values.items() if self._is_plain(value)}
        self._users, self._joined = defaultdict(set), {}
        for user, value in [*values.items(), (None, function.body.body)]:
            for each in relax.analysis.free_vars(value):
                self._users[each].add(user)
        for last in filter(self._is_product, self._calls):
            for core in self._between_products(last):
                self._join(self._with_transposes(core)) or self._join(core)

    def _is_plain(self, value: Any) -> bool:
        is_call = isinstance(value, tvm.ir.Call) and value.op.same_as(CALL_TIR) and len(value.args) == 2
        return is_call and isinstance(value.ty, relax.TensorType)

    def _operands(self, variable: Any) -> list[Any]:
        return list(self._calls[variable].args[1].fields)

    def _is_product(self, variable: Any) -> bool:
        return any(isinstance(each, Contraction) for each in self._parts(self._calls[variable].args[0]))

    def _between_products(self, last: Any) -> Iterator[list[Any]]:
        """In order, the calls from an earlier product to this one, if nothing else needs their results."""

        @functools.cache
        def earlier(variable: Any, steps: int = _MOST_STEPS) -> frozenset[Any]:
            """Itself and what it follows from, back to the nearest products. Empty if there is none."""
            if variable not in self._calls or not steps:
                return frozenset()
            if self._is_product(variable):
                return frozenset([variable])
            found = frozenset[Any]().union(*(earlier(each, steps - 1) for each in self._operands(variable)))
            return found and found | {variable}

        for found in map(earlier, self._operands(last)):
            if len(found) > 1 and all(self._users[each] <= found | {last} for each in found):
                yield [*(each for each in self._calls if each in found), last]

    def _with_transposes(self, core: list[Any]) -> list[Any]:
        """The kernels read and write split heads where they lie."""

        def moves(variable: Any) -> bool:
            return variable in self._calls and len(self._operands(variable)) == 1 and not self._is_product(variable)

        operands = dict.fromkeys(each for member in core for each in self._operands(member) if each not in core)
        before = [each for each in operands if moves(each) and self._users[each] <= set(core)]
        after = list(self._users[core[-1]])
        return [*before, *core, *(after if len(after) == 1 and moves(after[0]) else [])]

    def _join(self, members: list[Any]) -> bool:
        """Whether they hold an attention. Their function then takes the place of the last."""
        operands = list(dict.fromkeys(each for one in members for each in self._operands(one) if each not in members))
        function = self._as_one(members, operands)
        parts = _parts(function)
        if not (all(parts) and any(isinstance(each, Attention) for each in parts)):
            return False
        last = self._calls[members[-1]]
        self._joined[last] = relax.call_tir(self.builder_.add_func(function, "attention"), operands, last.ty)
        return True

    def _as_one(self, members: list[Any], operands: list[Any]) -> Any:
        """FuseTIR's function for a group that has these calls. It fuses only a group that something calls."""
        builder = relax.BlockBuilder()
        inner, outer = ([relax.Var(f"operand{at}", each.ty) for at, each in enumerate(operands)] for _ in range(2))
        values = dict(zip(operands, inner, strict=True))
        with builder.function("group", inner, {"Primitive": True}, private=True):
            with builder.dataflow():
                for each in members:
                    name, arguments = self._calls[each].args[0], [values[one] for one in self._operands(each)]
                    callee = builder.add_func(self._module[name], name.name_hint)
                    values[each] = builder.emit(relax.call_tir(callee, arguments, each.ty))
                result = builder.emit_output(values[members[-1]])
            group = builder.emit_func_output(result)
        with builder.function("main", outer):
            builder.emit_func_output(group(*outer))
        return relax.transform.FuseTIR()(builder.get())["group"]
