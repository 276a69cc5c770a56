"""The knobs of FlashAttention-3 on Hopper."""

import itertools

from tilescout.backends.cuda.target import Cuda
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.intrinsics.ptx import wgmma
from tilescout.ir.builder import ceil_div
from tilescout.ops import Attention
from tilescout.schedules.cuda.common.writer import Call
from tilescout.schedules.cuda.sm90.attention.config import AttentionBlocking, output_of, query_rows
from tilescout.schedules.cuda.sm90.attention.kernel import AttentionKernel
from tilescout.schedules.cuda.sm90.pipeline import ROW_MULTIPLE, require_hopper


@register
class AttentionWgmma(Family[Attention, Cuda]):
    name = "wgmma"
    op = "attention"
    target = "cuda"
    takes_ranges = True

    def knobs(self, work: Attention, target: Cuda) -> Ranges:
        require_hopper(work, target)
        if work.page:
            raise ScheduleError("it does not read a paged cache.")
        if any(size % ROW_MULTIPLE or size > wgmma.MOST_COLUMNS for size in (work.dim, work.v_dim)):
            raise ScheduleError(f"dim and v_dim must be multiples of {ROW_MULTIPLE}, up to {wgmma.MOST_COLUMNS}.")
        usual = "paired" if work.causal and work.q_len > 1 else "persistent"
        return {
            "consumers": [count for count in (1, 2, 3) if (count - 1) * wgmma.ROWS < query_rows(work)],
            "keys": [keys for keys in (32, 64, 80, 96, 128, 144, 160, 176, 192) if keys < max(33, work.kv_len + 64)],
            "stages": [2, 3, 4],
            "query_stages": [1, 2],
            "turns": [0, 1],
            "overlap": ["none", "steps", "tiles"],
            "lazy": [0, 1],
            "schedule": ["once", *(["persistent", "paired"] if work.shown else [usual])],
            "store": ["tma", "direct"] if output_of(work).stageable else ["direct"],
        }

    def default(self, work: Attention, target: Cuda) -> Knobs:
        ranges = self.knobs(work, target)
        varied = ("consumers", "keys", "query_stages", "schedule")
        fixed = {"stages": 2, "overlap": "steps", "lazy": 1, "store": ranges["store"][0]}

        def fits(knobs: Knobs) -> bool:
            return not AttentionBlocking(work, target, **knobs).problem()

        choices = (
            dict(zip(varied, values, strict=True)) for values in itertools.product(*(ranges[name] for name in varied))
        )
        legal = filter(fits, (each | fixed | {"turns": int(each["consumers"] > 1)} for each in choices))
        best = max(legal, key=lambda knobs: self.features(work, target, knobs)["estimated_efficiency"])
        return next(filter(fits, (best | {"stages": stages} for stages in (3, 2))))

    def check(self, work: Attention, target: Cuda, knobs: Knobs) -> None:
        if problem := AttentionBlocking(work, target, **knobs).problem():
            raise ScheduleError(f"{self.name}: {problem}")

    def features(self, work: Attention, target: Cuda, knobs: Knobs) -> dict[str, float]:
        return AttentionBlocking(work, target, **knobs).figures()

    def priority(self, work: Attention, target: Cuda) -> float:
        result = output_of(work)
        tiles = result.batches * ceil_div(result.rows, wgmma.ROWS)
        # Few queries with many keys would leave most of the GPU idle. The mma family has split-KV.
        return 1.8 if 3 * tiles < target.multiprocessors and work.kv_len >= max(2048, 4 * work.q_len) else 5

    def schedule(self, work: Attention, target: Cuda, knobs: Knobs) -> Program:
        call = Call(work)
        AttentionKernel(call, AttentionBlocking(work, target, **knobs)).write()
        return call.program()
