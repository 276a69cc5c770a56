"""Read a PrimFunc as stages. A nest of loops that is no stage stays as it is, with the reason."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import tvm
from tvm import s_tir, tirx

from tilescout.ir.dtypes import FLOAT8S, is_float, is_integer, working_type
from tilescout.ir.expression import Apply, Constant, Expression, Position, apply
from tilescout.ir.reducers import REDUCERS
from tilescout.ops.functions.limits import is_opaque, nodes_of
from tilescout.ops.recognise.distance_tables import DistanceTables
from tilescout.ops.recognise.indices import Index
from tilescout.ops.recognise.stages import Access, Buffer, Declined, Opaque, Stage, accesses, at, axes_for, axes_of
from tilescout.ops.recognise.values import read_value, type_of

_REDUCERS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
Buffers = dict[Any, Buffer]


def parameters(function: Any, constants: Collection[str] = ()) -> tuple[Buffer, ...]:
    """Each has its own name: a repeated one, or "out", ends in its place among them."""
    found: dict[str, Buffer] = {}
    for place, parameter in enumerate(function.params):
        name = _unused(str(parameter.name), [*found, "out"], place)
        shape = tuple(map(int, parameter.ty.shape))
        found[name] = Buffer(name, shape, str(parameter.ty.dtype.dtype), name in constants, parameter=place)
    return tuple(found.values())


def read(function: Any, constants: Collection[str] = ()) -> list[Stage | Opaque]:
    """In the order in which they run. Each buffer is written by one of them, before any reads it."""
    buffers: Buffers = dict(zip(function.params, parameters(function, constants), strict=True))
    try:
        nests = _nests(function, buffers)
    except Declined as reason:
        return [as_opaque(function, constants, str(reason))]
    found: list[Stage | Opaque] = []
    tables = DistanceTables()
    for nest in nests:
        sources, targets = _touched(nest, buffers)
        for each in targets if all(buffers[source].constant for source in sources) else ():
            buffers[each] = dataclasses.replace(buffers[each], constant=buffers[each].parameter is None)
        try:
            stages = list(_stages(nest, buffers, tables))
            tables.stages |= {
                each.output: each for each in stages if not each.reducer and is_integer(each.output.dtype)
            }
            found += [*(each for each in tables.made.values() if each not in found), *stages]
        except Declined as reason:
            found.append(_opaque(function, _root(nest), str(reason), buffers))
    return found


def as_opaque(function: Any, constants: Collection[str], reason: str) -> Opaque:
    """The whole function, unread."""
    buffers = dict(zip(function.params, parameters(function, constants), strict=True))
    return _opaque(function, function.body, reason, buffers)


def _nests(function: Any, buffers: Buffers) -> list[Any]:
    """The statements at the top. The intermediates are added to `buffers`."""
    body = function.body
    aliases = nodes_of(body, tirx.DeclBuffer) or any(
        nodes_of(body, s_tir.SBlock, lambda block: len(block.match_buffers))
    )
    if is_opaque(function) or aliases or nodes_of(body, tirx.Evaluate):
        raise Declined("it has a while loop or a call, or a second name for a buffer's memory")
    root = isinstance(body, s_tir.SBlockRealize) and not body.block.iter_vars and body.block.init is None
    for each in body.block.alloc_buffers if root else ():
        if not all(isinstance(size, tirx.IntImm) for size in each.ty.shape):
            raise Declined(f"{each.name} has no fixed shape")
        name = _unused(str(each.name), [*(known.name for known in buffers.values()), "out"], len(buffers))
        buffers[each] = Buffer(name, tuple(map(int, each.ty.shape)), type_of(each))
    if any(len(each.ty.strides) or not _is(each.ty.elem_offset, 0) or not buffers[each].size for each in buffers):
        raise Declined("a buffer is empty, or has strides or an offset of its own")
    body = body.block.body if root and _is(body.predicate, 1) else body
    nests = list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]
    if not all(isinstance(each, tirx.For | s_tir.SBlockRealize | tirx.BufferStore) for each in nests):
        raise Declined("it is not a sequence of loops")
    unwritten = Counter(each for nest in nests for each in _touched(nest, buffers)[1])
    unwritten.update(each for each in buffers if each not in unwritten and buffers[each].parameter is None)
    for nest in nests:
        sources, targets = _touched(nest, buffers)
        unwritten.subtract(targets)
        if early := [buffers[each].name for each in (*targets, *sources) if unwritten[each]]:
            raise Declined(f"it writes {early[0]} in several places, or reads it first")
    return nests


def _stages(nest: Any, buffers: Buffers, tables: DistanceTables) -> Iterator[Stage]:
    ranges, body, init = _loops(nest)
    positions = {each: Position(f"loop{number}", len(span)) for number, (each, span) in enumerate(ranges.items())}
    variables: dict[Any, Expression] = {
        each: (Index.of(position) + ranges[each].start).expression.astype(type_of(each))
        for each, position in positions.items()
    }
    loops = [each for each in positions.values() if each.extent > 1]
    starts = dict(_stores(init, variables, buffers, tables)) if init else {}
    stores = _stores(body, variables, buffers, tables)
    own = {target.buffer for target, _ in stores}
    if len(own) < len(stores) or set(starts) - {target for target, _ in stores}:
        raise Declined("it stores to one buffer twice")
    for target, value in stores:
        if target.dtype in FLOAT8S:
            raise Declined(f"it stores {target.dtype}")
        spatial = _spatial(target)
        rest = [each for each in loops if each not in spatial]
        name = _name(nest) if len(stores) == 1 else target.name
        if bool(rest) != bool(init) and (rest or target not in starts):
            raise Declined(f"it stores to each element of {target.name} several times")
        for stage in (
            _reduction(target, value, starts.get(target), spatial, rest)
            if init
            else [Stage(target.buffer, at(value, spatial))]
        ):
            if own & {*stage.reads}:
                raise Declined("it reads what it writes, and is no sum, product, maximum or minimum")
            yield dataclasses.replace(stage, name=name)


def _reduction(
    target: Access, value: Expression, start: Expression | None, spatial: dict[Position, Index], rest: list[Position]
) -> list[Stage]:
    """One that starts from another value than its identity is followed by a stage that brings that value in."""
    buffer = target.buffer
    if start is None or not isinstance(value, Apply) or value.op not in _REDUCERS or target.value not in value.operands:
        raise Declined("its reduction is no sum, product, maximum or minimum")
    if not axes_of(start).isdisjoint(rest):
        raise Declined("its reduction starts from a value that varies along it")
    kind, term = _REDUCERS[value.op], value.operands[value.operands[0] == target.value]
    axes = tuple(Position(f"{buffer.name}.k{number}", each.extent) for number, each in enumerate(rest))
    term = at(term, spatial | dict(zip(rest, map(Index.of, axes), strict=True)))
    if start == Constant(REDUCERS[kind].identity(buffer.dtype), start.dtype):
        return [Stage(buffer, term, kind, axes)]
    if isinstance(start, Constant) and kind in ("max", "min") and is_float(buffer.dtype):
        return [Stage(buffer, term, kind, axes, start.value)]
    total = Buffer(f"{buffer.name}.{kind}", buffer.shape, working_type(buffer.dtype), buffer.constant)
    whole = apply(value.op, Access.of(total, axes_for(buffer.shape)), at(start, spatial))
    return [Stage(total, term, kind, axes), Stage(buffer, whole)]


def _loops(nest: Any) -> tuple[dict[Any, range], Any, Any]:
    """Each variable's range, the innermost statements, and those that start a reduction."""
    ranges = {}
    while isinstance(nest, tirx.For):
        fixed = all(isinstance(each, tirx.IntImm) for each in (nest.min, nest.extent))
        if not fixed or not (nest.step is None or _is(nest.step, 1)):
            raise Declined("a loop does not run over a fixed range in steps of 1")
        ranges[nest.loop_var], nest = range(int(nest.min), int(nest.min) + int(nest.extent)), nest.body
    if not all(ranges.values()):
        raise Declined("a loop is empty")
    if not isinstance(nest, s_tir.SBlockRealize):
        return ranges, nest, None
    block, own = nest.block, {}
    for axis, value in zip(block.iter_vars, nest.iter_values, strict=True):
        span = range(1) if _is(value, 0) else ranges.pop(value, range(0))
        own[axis.var] = span if _is(axis.dom.min, span.start) else range(0)
        # The start runs where the reduction's axes begin, so they must be those that the store leaves out.
        stored = any(
            axis.var in nodes_of(index, tirx.Var)
            for each in nodes_of(block.body, tirx.BufferStore)
            for index in each.indices
        )
        if block.init is not None and len(span) > 1 and stored == (axis.iter_type == tirx.IterVar.CommReduce):
            raise Declined("its axes are not marked as it uses them")
    if not all(own.values()) or any(len(each) > 1 for each in ranges.values()) or not _is(nest.predicate, 1):
        raise Declined("its loops are scheduled already")
    return own, block.body, block.init


def _stores(
    body: Any, variables: dict[Any, Expression], buffers: Buffers, tables: DistanceTables
) -> list[tuple[Access, Expression]]:
    variables, found = dict(variables), []
    for each in body.seq if isinstance(body, tirx.SeqStmt) else [body]:
        if isinstance(each, tirx.Bind):
            variables[each.var] = read_value(each.value, variables, buffers, tables)
        elif isinstance(each, tirx.BufferStore):
            (target,) = accesses(read_value(tirx.BufferLoad(each.buffer, each.indices), variables, buffers, tables))
            if target.buffer in tables.made:
                raise Declined(f"it does not fill {each.buffer.name} in a plain order")
            found.append((target, read_value(each.value, variables, buffers, tables)))
        else:
            raise Declined("its loops hold more than stores")
    return found


def _spatial(target: Access) -> dict[Position, Index]:
    """Each loop of a store that fills its buffer once, from the buffer's own axes."""
    offset, size = target.offset, 1
    own, found = axes_for(target.buffer.shape), {}
    for loop, stride in sorted(offset.terms, key=lambda term: term[1]):
        if not isinstance(loop, Position) or stride != size:
            break
        found[loop], size = Index.flat(own, target.buffer.shape) // stride % loop.extent, size * loop.extent
    if offset.constant or size != target.buffer.size or len(found) < len(offset.terms):
        raise Declined(f"it does not fill {target.name} in a plain order")
    return found


def _touched(statement: Any, buffers: Buffers) -> tuple[list[Any], list[Any]]:
    """The buffers that it only reads, and those that it writes."""
    loaded = set(nodes_of(statement, tvm.ir.TensorLoad, lambda load: load.source))
    written = set(nodes_of(statement, tirx.BufferStore, lambda store: store.buffer))
    return [each for each in buffers if each in loaded - written], [each for each in buffers if each in written]


def _opaque(function: Any, body: Any, reason: str, buffers: Buffers) -> Opaque:
    sources, targets = _touched(body, buffers)
    if body.same_as(function.body):
        # A call may touch any parameter. The last is an output, as it is of every kernel.
        targets = [each for each in buffers if each in targets or each.same_as(function.params[-1])]
        sources = [each for each in buffers if each not in targets]
    alone = tirx.PrimFunc([*sources, *targets], body, attrs=function.attrs)
    return Opaque(
        _name(body), reason, tuple(map(buffers.__getitem__, sources)), tuple(map(buffers.__getitem__, targets)), alone
    )


def _root(nest: Any) -> Any:
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", nest))


def _name(statement: Any) -> str:
    blocks = [each for each in nodes_of(statement, s_tir.SBlock, lambda block: str(block.name_hint)) if each != "root"]
    return ", ".join(
        dict.fromkeys(blocks or nodes_of(statement, tirx.BufferStore, lambda store: str(store.buffer.name)))
    )


def _unused(name: str, taken: Collection[str], place: int) -> str:
    return _unused(f"{name}_{place}", taken, place) if name in taken else name


def _is(node: Any, number: int) -> bool:
    return isinstance(node, tirx.IntImm) and node.value == number
