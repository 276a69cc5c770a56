"""The knobs, limits and launches that the FlashAttention families on mma and the ordinary cores share."""

from abc import abstractmethod

from tilescout.backends.cuda.target import Cuda
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges
from tilescout.ir.builder import ceil_div, round_up
from tilescout.ops import Attention
from tilescout.ops.fields import MOST_ELEMENTS
from tilescout.schedules.cuda.common.attention_block import parts_of, rows_of, write_merge
from tilescout.schedules.cuda.common.resources import Footprint
from tilescout.schedules.cuda.common.writer import Call, KernelWriter

_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32, 64)


class CudaAttention(Family[Attention, Cuda]):
    """A block takes `rows` queries through the keys, `keys` at a time, and never stores a score."""

    op = "attention"
    target = "cuda"
    takes_ranges = True

    @abstractmethod
    def tile_knobs(self, work: Attention, target: Cuda) -> Ranges: ...

    @abstractmethod
    def starting_points(self, work: Attention) -> list[Knobs]:
        """Good tiles, from the largest down."""

    @abstractmethod
    def footprint(self, work: Attention, knobs: Knobs) -> Footprint:
        """Raises ScheduleError for a tile that its threads cannot share out."""

    @abstractmethod
    def write_block(self, writer: KernelWriter, work: Attention, knobs: Knobs) -> None: ...

    def knobs(self, work: Attention, target: Cuda) -> Ranges:
        ranges = self.tile_knobs(work, target)
        if not self.footprint(work, self.starting_points(work)[-1]).resident(target):
            raise ScheduleError(f"heads of dim={work.dim} and v_dim={work.v_dim} do not fit even its smallest tile.")
        return ranges | {"split": [each for each in _SPLITS if each == 1 or 128 * each <= work.kv_len]}

    def default(self, work: Attention, target: Cuda) -> Knobs:
        """The largest tile that fits and leaves few multiprocessors idle, or else the smallest, with split-KV."""
        points = [each | {"split": 1} for each in self.starting_points(work)]
        points = [each for each in points if self.footprint(work, each).resident(target)]
        points = [each for each in points if self.footprint(work, each).portable(target)] or points[-1:]
        knobs = next((each for each in points if _blocks(work, each) >= 0.9 * target.multiprocessors), points[-1])
        most = min(1.5 * target.multiprocessors / _blocks(work, knobs), (work.window or work.kv_len) / 256)
        return knobs | {"split": max(each for each in _SPLITS if each <= max(1, most))}

    def check(self, work: Attention, target: Cuda, knobs: Knobs) -> None:
        self.footprint(work, knobs).check(target)
        split = knobs["split"]
        if split > 1 and (split * knobs["keys"] > work.kv_len or _blocks(work, knobs) > 16 * target.multiprocessors):
            raise ScheduleError(f"split={split} leaves too few keys to a block, or there are blocks enough already.")
        if parts_of(knobs) * work.output.size > MOST_ELEMENTS // 2:
            raise ScheduleError("its indices would not fit 32 bits.")

    def features(self, work: Attention, target: Cuda, knobs: Knobs) -> dict[str, float]:
        return self.footprint(work, knobs).features(target, _blocks(work, knobs)) | {
            "tile_use": rows_of(work) / round_up(rows_of(work), knobs["rows"]),
            "steps": ceil_div(work.kv_len, knobs["keys"] * knobs["split"]),
        }

    def schedule(self, work: Attention, target: Cuda, knobs: Knobs) -> Program:
        call, parts, footprint = Call(work), parts_of(knobs), self.footprint(work, knobs)
        if parts > 1:
            call.workspace("partial", parts * work.output.size)
            call.workspace("softmax", 2 * parts * work.output.size // work.v_dim)
        name, blocks = f"attention_{self.name}", _blocks(work, knobs)
        self.write_block(call.kernel(name, blocks, footprint.threads, footprint.launch_bound(target)), work, knobs)
        if parts > 1:
            write_merge(call, work, parts, overlaps=target.capability >= 90)
        return call.program()


def _blocks(work: Attention, knobs: Knobs) -> int:
    return work.batch * work.kv_heads * ceil_div(rows_of(work), knobs["rows"]) * knobs["split"]
