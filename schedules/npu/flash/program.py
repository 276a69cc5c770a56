"""The program of a `FlashPlan`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from tilescout.intrinsics import npu
from tilescout.ir.builder import Index, both, equal, select, smaller
from tilescout.ir.dtypes import working_type
from tilescout.ir.operand import Operand
from tilescout.ops.attention.key_range import KeyRange, clamp
from tilescout.ops.attention.scores import ScoreSite, add_mask, origin_of
from tilescout.ops.attention.scoring import Lookup
from tilescout.ops.attention.workload import ScoredAttention
from tilescout.ops.stages import EMITTER, unflatten
from tilescout.schedules.npu.flash.plan import FlashPlan
from tilescout.schedules.npu.writer import NpuWriter

# A row max starts finite, so that a row with no key yet has weights of 0 and not NaN.
_LOWEST = float(np.finfo(np.float32).min)


class PartialAttention(ScoredAttention):
    """Over a part of the keys. In place of its result, each row gives its softmax state, to merge with the others'."""

    @property
    def output(self) -> Operand:
        return Operand("out", self.in_layout(self.batch, self.heads, self.q_len, self.v_dim + 2), "float32")


def write(plan: FlashPlan, resident: list[str]) -> Any:
    writer = NpuWriter(plan.work)
    # For each split of a row, its softmax state: its unnormalised result, then its row max and its row sum.
    shape = (plan.planes * plan.rows, plan.splits, plan.work.v_dim + 2)
    partials = writer.buffer("partials", shape, scope="global") if plan.splits > 1 else None
    for team in writer.cores("team", plan.teams):
        for member in writer.cores("member", plan.sharers):
            for (turn,) in writer.grid(turn=plan.turns(team)):
                _Item(writer, plan, member, *plan.item(team, turn)).write(partials)
    if partials is not None:
        _merge(writer, plan, partials)
    return writer.module(resident)


@dataclass(frozen=True, kw_only=True)
class _GatheredSite(ScoreSite):
    """A score whose operands are in L1 already."""

    gathered: dict[str, Any]

    def look_up(self, lookup: Lookup) -> Any:
        return self.gathered[lookup.name].astype(working_type(lookup.operand.dtype))


class _Item:
    """One core's chunk of rows against its chunks of keys."""

    def __init__(self, writer: NpuWriter, plan: FlashPlan, member: Index, plane: Index, block: Index, split: Index):
        self.writer, self.plan, self.work = writer, plan, plan.work
        self.plane, self.block, self.split = plane, block, split
        self.sequence, self.kv_head = plane // self.work.kv_heads, plane % self.work.kv_heads
        self.first_row = block * plan.block_rows + member * plan.q_chunk
        self.held_rows = min(plan.q_chunk, plan.rows)
        ragged = plan.rows % plan.block_rows
        self.real_rows = smaller(self.held_rows, plan.rows - self.first_row) if ragged else self.held_rows
        self.length: Index = self.work.kv_len
        self.queries = writer.buffer("queries", (plan.q_chunk, plan.padded_dims[0]), self.work.dtype)
        self.accumulator = writer.buffer("accumulator", (plan.q_chunk, plan.padded_dims[1]))
        self.row_max, self.row_sum = (writer.buffer(name, (plan.q_chunk,)) for name in ("row_max", "row_sum"))

    def write(self, partials: Any) -> None:
        writer, plan, work = self.writer, self.plan, self.work
        if work.lengths:
            length = writer.buffer("length", (1,), "int32")
            writer.store("load length", length, [0], writer.operands["lengths"][self.sequence], self._marks("lengths"))
            self.length = clamp(length[0], work.kv_len)
        for buffer, value in ((self.queries, 0), (self.accumulator, 0), (self.row_max, _LOWEST), (self.row_sum, 0)):
            writer.fill(buffer, value)
        for row, feature in writer.grid(row=self.real_rows, feature=work.dim):
            value = writer.operands["q"][work.in_layout(*self._position(row), feature)]
            writer.store("load q", self.queries, [row, feature], value, self._marks("q"))
        first, count = plan.key_chunks(self.block, self.split, self.length)
        for (step,) in writer.grid(step=count):
            first_key = (first + step) * plan.k_chunk
            keys, values = self._load_cache("k", first_key), self._load_cache("v", first_key)
            gathered = self._gather(first_key)
            for (strip,) in writer.grid(strip=plan.q_chunk // plan.strip):
                self._strip(strip * plan.strip, first_key, keys, values, gathered)
        if partials is None and not isinstance(work, PartialAttention):
            self._store_result()
        else:
            self._store_partial(partials)

    def _position(self, row: Index) -> tuple[Index, Index, Index]:
        """A row past the last repeats it, so that what it looks up exists."""
        row = self.first_row + row
        row = smaller(row, self.plan.rows - 1) if self.plan.rows % self.plan.block_rows else row
        return _position(self.plan, self.sequence, self.kv_head, row)

    def _marks(self, operand: str) -> dict[str, Any]:
        stored = {npu.FORMAT: self.plan.formats[operand]} if operand in self.plan.formats else {}
        return {npu.DEPTH: self.plan.depth, npu.MULTICAST: 1} | stored

    def _exists(self, key: Index) -> Any:
        return key < self.length if self.work.lengths or self.work.kv_len % self.plan.k_chunk else True

    def _load_cache(self, name: str, first_key: Index) -> Any:
        """A chunk of keys, transposed, or of values. Past the sequence's end it holds zeros."""
        writer, plan, work = self.writer, self.plan, self.work
        features, padded = (work.dim, work.v_dim)[name == "v"], plan.padded_dims[name == "v"]
        order = slice(None, None, 1 if name == "v" else -1)
        chunk = writer.buffer("values" if name == "v" else "keys", [plan.k_chunk, padded][order], work.dtype)
        if features < padded:
            writer.fill(chunk, 0)
        for key, feature in writer.grid(key=plan.k_chunk, feature=features):
            page, slot = self.sequence, (token := first_key + key)
            if work.page:
                entry = writer.operands["table"][self.sequence, smaller(token // work.page, work.table_width - 1)]
                page, slot = clamp(entry, work.pages - 1), token % work.page
            value = writer.operands[name][work.in_layout(page, self.kv_head, slot, feature)]
            if (exists := self._exists(token)) is not True:
                value = tirx.if_then_else(exists, value, tirx.const(0, work.dtype))
            writer.store(f"load {name}", chunk, [key, feature][order], value, self._marks(name))
        return chunk

    def _gather(self, first_key: Index) -> dict[str, Any]:
        """The chunks of the mask and of the score's operands."""
        writer, plan, work, chunks = self.writer, self.plan, self.work, {}

        def element(name: str, offset: Index) -> Any:
            operand = writer.operands[name]
            value = operand[tuple(unflatten(offset, list(map(int, operand.ty.shape))))]
            return value.astype(working_type(EMITTER.type_of(value)))

        if work.mask:
            chunks["mask"] = writer.buffer("mask_chunk", (plan.q_chunk, plan.k_chunk), work.inputs[3].dtype)
            writer.fill(chunks["mask"], 0)
            for row, key in writer.grid(row=self.held_rows, key=plan.k_chunk):
                sequence, head, query = self._position(row)
                entry = sequence, head if work.mask_heads else 0, query, smaller(first_key + key, work.kv_len - 1)
                writer.store(
                    "load mask", chunks["mask"], [row, key], writer.operands["mask"][entry], self._marks("mask")
                )
        for lookup in work.scoring.lookups:
            rows, keys = plan.lookup_shape(lookup)
            name = lookup.operand.name
            chunks[lookup.name] = chunk = writer.buffer(f"{name}_chunk", (rows, keys), lookup.operand.dtype)
            for row, key in writer.grid(row=min(rows, plan.rows), key=keys):
                origin = origin_of(*self._position(row), first_key + key, self.length)
                value = ScoreSite(work, EMITTER, element, origin).look_up(lookup)
                writer.store(f"load {name}", chunk, [row, key], value, self._marks(name))
        return chunks

    def _score(self, product: Any, row: Index, key: Index, first_key: Index, chunks: dict[str, Any]) -> Any:
        work, position, token = self.work, self._position(row), first_key + key
        gathered = {
            name: chunk[row if int(chunk.ty.shape[0]) > 1 else 0, key if int(chunk.ty.shape[1]) > 1 else 0]
            for name, chunk in chunks.items()
        }
        origin = origin_of(*position, token, self.length)
        site = _GatheredSite(work, EMITTER, lambda *_: None, origin, gathered=gathered)
        score = site.lower(work.score, tirx.Mul(product, tirx.const(work.scale, "float32")))
        if work.adds_mask:
            score = add_mask(work, score, gathered["mask"].astype("float32"))
        visible = both(
            token < KeyRange(work, self.length).end(position[2]) if work.causal else self._exists(token),
            True if work.shown is None else site.lower(work.shown),
            gathered["mask"] if work.mask and not work.adds_mask else True,
        )
        return select(visible, score, -math.inf)

    def _strip(self, top: Index, first_key: Index, keys: Any, values: Any, gathered: dict[str, Any]) -> None:
        """One step of the online softmax, for the rows from `top`."""
        writer, plan = self.writer, self.plan
        row_max, row_sum, accumulator = self.row_max, self.row_sum, self.accumulator
        scores = writer.buffer("scores", (plan.strip, plan.k_chunk))
        weights = writer.buffer("weights", (plan.strip, plan.k_chunk), self.work.dtype)
        new_max, correction = (writer.buffer(name, (plan.strip,)) for name in ("new_max", "correction"))
        beside, slots = {npu.BESIDE: plan.overlap}, {npu.DEPTH: 1 + plan.overlap}
        rows = min(plan.strip, plan.rows)

        for buffer, value in ((scores, 0), (weights, 0), (new_max, _LOWEST)):
            writer.fill(buffer, value)
        self._multiply("scores", (self.queries, top), keys, (scores, 0))
        for row, key in writer.grid(row=rows, key=plan.k_chunk):
            score = self._score(scores[row, key], top + row, key, first_key, gathered)
            writer.store("scale and mask", scores, [row, key], score, beside | slots)
        for row, key in writer.grid(row=rows, key=plan.k_chunk):
            writer.store("chunk max", new_max, [row], tirx.max(new_max[row], scores[row, key]), beside)
        for (row,) in writer.grid(row=rows):
            change = tirx.min(row_max[top + row] - new_max[row], 0.0)
            writer.store("correction", correction, [row], tirx.exp(change))
        for (row,) in writer.grid(row=rows):
            writer.store("row max", row_max, [top + row], tirx.max(row_max[top + row], new_max[row]))
        for (row,) in writer.grid(row=rows):
            writer.store("rescale sum", row_sum, [top + row], row_sum[top + row] * correction[row])
        for row, feature in writer.grid(row=rows, feature=self.work.v_dim):
            rescaled = accumulator[top + row, feature] * correction[row]
            writer.store("rescale", accumulator, [top + row, feature], rescaled)
        for row, key in writer.grid(row=rows, key=plan.k_chunk):
            weight = tirx.exp(scores[row, key] - row_max[top + row])
            writer.store("weights", weights, [row, key], weight, beside | slots)
        # The sum is of the weights as the unit sees them, rounded to its type.
        for row, key in writer.grid(row=rows, key=plan.k_chunk):
            total = row_sum[top + row] + weights[row, key].astype("float32")
            writer.store("row sum", row_sum, [top + row], total, beside)
        self._multiply("mixed", (weights, 0), values, (accumulator, top))

    def _multiply(self, name: str, a: tuple[Any, Index], b: Any, sums: tuple[Any, Index]) -> None:
        """sums += a b, for a strip of `a` and of `sums` that starts at the row given with each."""
        plan, unit, (terms, columns) = self.plan, self.plan.unit, map(int, b.ty.shape)
        height, width = plan.sub_block(columns)
        extents = {"sub_m": plan.strip // unit.m // height, "sub_n": columns // unit.n // width}
        sides = {"m": height, "n": width, "k": terms // unit.k}
        # What streams through a systolic array goes innermost.
        extents |= {side: sides[side] for side in {"ws": "knm", "os": "mnk"}.get(unit.dataflow, "kmn")}
        intrinsic = npu.intrinsic(self.work, plan.target, npu.L1)
        for indices in self.writer.grid(**extents):
            at = dict(zip(extents, indices, strict=True))
            row, column = (at["sub_m"] * height + at["m"]) * unit.m, (at["sub_n"] * width + at["n"]) * unit.n
            term = at["k"] * unit.k
            corners = (a[0], a[1] + row, term), (b, term, column), (sums[0], sums[1] + row, column)
            self.writer.call(name, intrinsic, *corners)

    def _store_result(self) -> None:
        writer, work = self.writer, self.work
        result = writer.buffer("result", (self.held_rows, work.v_dim), work.out_dtype)
        for row, feature in writer.grid(row=self.held_rows, feature=work.v_dim):
            value = self.accumulator[row, feature] / tirx.max(self.row_sum[row], work.least_row_sum)
            writer.store("normalise", result, [row, feature], value)
        stored = {npu.FORMAT: self.plan.formats["out"]} if "out" in self.plan.formats else None
        for row, feature in writer.grid(row=self.real_rows, feature=work.v_dim):
            indices = work.in_layout(*self._position(row), feature)
            writer.store("store out", writer.operands["out"], indices, result[row, feature], stored)

    def _store_partial(self, partials: Any) -> None:
        writer, v_dim = self.writer, self.work.v_dim
        state = writer.buffer("state", (self.held_rows, v_dim + 2))
        for row, column in writer.grid(row=self.held_rows, column=v_dim + 2):
            statistic = select(column > v_dim, self.row_sum[row], self.row_max[row])
            value = tirx.if_then_else(column < v_dim, self.accumulator[row, column], statistic)
            writer.store("pack state", state, [row, column], value)
        for row, column in writer.grid(row=self.real_rows, column=v_dim + 2):
            if partials is None:
                indices = self.work.in_layout(*self._position(row), column)
                writer.store("store out", writer.operands["out"], indices, state[row, column])
            else:
                indices = self.plane * self.plan.rows + self.first_row + row, self.split, column
                writer.store("store state", partials, indices, state[row, column])


def _position(plan: FlashPlan, sequence: Index, kv_head: Index, row: Index) -> tuple[Index, Index, Index]:
    """The sequence, head and query of one of a plane's rows."""
    return sequence, kv_head * plan.work.group + row % plan.work.group, row // plan.work.group


def _merge(writer: NpuWriter, plan: FlashPlan, partials: Any) -> None:
    """Each split counts by the exponential of its row max less the largest, which cannot overflow."""
    work, rows, splits, v_dim = plan.work, plan.merged_rows, plan.splits, plan.work.v_dim
    every, (cores, turns) = plan.planes * plan.rows, plan.merging
    states = writer.buffer("states", (rows, splits, v_dim + 2))
    largest, merged = writer.buffer("largest", (rows,)), writer.buffer("merged", (rows, v_dim + 1))
    for core in writer.cores("core", cores):
        for (turn,) in writer.grid(turn=turns):
            top = (core * turns + turn) * rows
            real = smaller(rows, every - top)
            writer.fill(largest, _LOWEST)
            writer.fill(merged, 0)
            for row, split, column in writer.grid(row=real, split=splits, column=v_dim + 2):
                writer.store("load states", states, [row, split, column], partials[top + row, split, column])
            for row, split in writer.grid(row=real, split=splits):
                writer.store("largest", largest, [row], tirx.max(largest[row], states[row, split, v_dim]))
            # A split's share takes the place of its row max.
            for row, split in writer.grid(row=real, split=splits):
                writer.store("shares", states, [row, split, v_dim], tirx.exp(states[row, split, v_dim] - largest[row]))
            for row, split, column in writer.grid(row=real, split=splits, column=v_dim + 1):
                term = states[row, split, column + column // v_dim] * states[row, split, v_dim]
                writer.store("merge", merged, [row, column], merged[row, column] + term)
            for row, feature in writer.grid(row=real, feature=work.output.shape[-1]):
                plane = (top + row) // plan.rows
                position = _position(plan, plane // work.kv_heads, plane % work.kv_heads, (top + row) % plan.rows)
                if isinstance(work, PartialAttention):
                    value = select(equal(feature, v_dim), largest[row], merged[row, smaller(feature, v_dim)])
                else:
                    value = merged[row, feature] / tirx.max(merged[row, v_dim], work.least_row_sum)
                writer.store("normalise", writer.operands["out"], work.in_layout(*position, feature), value)
