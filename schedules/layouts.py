"""Move the steps that only lay a constant operand out from a schedule's `main` to functions that run ahead of time."""

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tilescout.ops import Workload

# MetaSchedule's annotation for such a block. Stock TVM runs it in place, unless a pass of its own moves it.
LAYOUT = "meta_schedule.layout_rewrite_preproc"


def hoist(module: Any, work: Workload) -> Any:
    """A marked block stays where it is unless it has its own loops, and is the only reader of one constant operand."""
    for position, operand in enumerate(work.inputs):
        if operand.constant and "main" in module and (found := _split(module["main"], position)):
            name = f"prepare_{operand.name}"
            functions = {"main": found[0], name: found[1].with_attr("global_symbol", name)}
            module = tvm.IRModule({key.name_hint: each for key, each in module.functions.items()} | functions)
    return module


def _split(function: Any, position: int) -> tuple[Any, Any] | None:
    root = getattr(function.body, "block", None)
    if root is None or not isinstance(root.body, tirx.SeqStmt):
        return None
    given, nests = function.params[position], list(root.body.seq)
    readers = [nest for nest in nests if any(given.same_as(each) for each in _buffers(nest, "reads"))]
    if len(readers) != 1 or len(blocks := _blocks(readers[0])) != 1 or LAYOUT not in blocks[0].annotations:
        return None
    rest = [nest for nest in nests if not nest.same_as(readers[0])]
    laid_out = blocks[0].writes[0].source
    owned = [each for each in root.alloc_buffers if not each.same_as(laid_out)]
    rewritten = any(laid_out.same_as(each) for nest in rest for each in _buffers(nest, "writes"))
    if len(blocks[0].reads) != 1 or len(owned) == len(root.alloc_buffers) or rewritten:
        return None

    def with_root(parameters: list[Any], body: Any, buffers: list[Any]) -> Any:
        block = s_tir.SBlock([], [], [], "root", body, alloc_buffers=buffers, annotations=root.annotations)
        return tirx.PrimFunc(parameters, s_tir.SBlockRealize([], True, block), function.ret_type, function.attrs)

    parameters = [laid_out if each.same_as(given) else each for each in function.params]
    main = with_root(parameters, tirx.SeqStmt(rest) if rest[1:] else rest[0], owned)
    return main, s_tir.renew_defs(with_root([given, laid_out], readers[0], []))


def _blocks(nest: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(nest, (s_tir.SBlock, found.append))
    return found


def _buffers(nest: Any, access: str) -> list[Any]:
    return [region.source for block in _blocks(nest) for region in getattr(block, access)]
