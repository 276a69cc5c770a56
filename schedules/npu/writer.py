"""Write an NPU's program statement by statement, in the blocks and annotations that the timing model reads."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from tilescout.intrinsics import npu
from tilescout.ir.builder import Builder, Index, sequence
from tilescout.ir.vectors import constant
from tilescout.ops import Workload

Annotations = Mapping[str, Any] | None


class NpuWriter(Builder):
    """A loop of length 1 is written too, since a buffer's slots belong to the innermost loop around its uses."""

    index_type = "int32"

    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.operands = {
            each.name: tirx.decl_buffer(each.shape, each.dtype, each.name) for each in (*work.inputs, *work.outputs)
        }
        self._buffers: list[Any] = []

    def buffer(self, name: str, shape: Sequence[int], dtype: str = "float32", scope: str = npu.L1) -> Any:
        self._buffers.append(tirx.decl_buffer(tuple(shape), dtype, name, scope=scope))
        return self._buffers[-1]

    def cores(self, name: str, count: int) -> Iterator[Index]:
        return self._for(name, 0, count, tirx.ForKind.SERIAL, annotations={npu.CORES: 1})

    def grid(self, **extents: Index) -> Iterator[list[Index]]:
        """A nest of loops, outermost first."""
        (name, extent), *inner = extents.items()
        for index in self._for(name, 0, extent, tirx.ForKind.SERIAL):
            for rest in self.grid(**dict(inner)) if inner else [[]]:
                yield [index, *rest]

    def store(self, name: str, buffer: Any, indices: Sequence[Index], value: Any, marks: Annotations = None) -> None:
        value = constant(value, dtype := str(buffer.ty.dtype.dtype)).astype(dtype)
        statement = tirx.BufferStore(buffer, value, [constant(each) for each in indices])
        self._block(s_tir.SBlock([], [], [], name, statement, annotations=marks))

    def fill(self, buffer: Any, value: float) -> None:
        for indices in self.grid(**{f"axis_{axis}": int(size) for axis, size in enumerate(buffer.ty.shape)}):
            self.store(f"fill {buffer.name}", buffer, indices, value)

    def call(self, name: str, intrinsic: str, *corners: tuple[Any, Index, Index], marks: Annotations = None) -> None:
        """The unit, on the tiles of a, b and the sums that start at these buffers, rows and columns."""
        function, matches = s_tir.renew_defs(s_tir.TensorIntrin.get(intrinsic).impl), []
        for tile, (buffer, *starts) in zip(function.params, corners, strict=True):
            axes = list(map(tvm.ir.Range.from_min_extent, map(constant, starts), tile.ty.shape))
            matches.append(s_tir.MatchBufferRegion(tile, tirx.BufferRegion(buffer, axes)))
        a, b, sums = (each.source for each in matches)
        body = function.body.block.body
        self._block(s_tir.SBlock([], [sums, a, b], [sums], name, body, match_buffers=matches, annotations=marks))

    def module(self, resident: Sequence[str] = ()) -> Any:
        root = s_tir.SBlock([], [], [], "root", sequence(self._scopes[0]), alloc_buffers=self._buffers)
        function = tirx.PrimFunc(list(self.operands.values()), s_tir.SBlockRealize([], True, root))
        attributes = {"global_symbol": "main", "s_tir": True, "tirx.noalias": True, npu.RESIDENT: list(resident)}
        return tvm.IRModule({"main": function.with_attr(attributes)})

    def _block(self, block: Any) -> None:
        self.emit(s_tir.SBlockRealize([], True, block))
