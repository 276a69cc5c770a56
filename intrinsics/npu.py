"""An NPU's matmul unit as a TensorIntrin, made from its description, and the C model that runs it on the host."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tvm.script import tirx as T

from tilescout.backends.npu.target import Npu, Unit
from tilescout.intrinsics import register
from tilescout.ir.dtypes import BLOCK_FLOATS, TYPES, working_type
from tilescout.ops import Workload

# Memory scopes. Anything else is DRAM.
L1 = "global.l1"
ACCUMULATOR = "global.acc"

# What a schedule tells the timing model beyond its loops and scopes.
CORES = "npu.cores"  # on a loop: its iterations run on different cores
DEPTH = "npu.depth"  # on a block: the slots of the circular buffer that it fills, or else empties
MULTICAST = "npu.multicast"  # on a load: cores that need the same block share one read
FORMAT = "npu.format"  # on a copy: the type in which the data is stored and moved, if not its buffer's
MASKED = "npu.masked"  # on the unit's block: the real m, n and k, past which a systolic array streams nothing
GATHER = "npu.gather"  # on a load from a shard in L1: the elements in each contiguous piece that it gathers
TILIZE = "npu.tilize"  # on a copy within L1 that turns gathered rows into tiles: the cores that take turns at it
HALO = "npu.halo"  # on a pass that gives each core its shard of an image and the pixels around it: those cores
BESIDE = "npu.beside"  # on vector work: it runs while the unit makes the calls of the same loop's other iterations
RESIDENT = "npu.resident"  # on the function: the buffers that live sharded over the cores' L1, not in DRAM

_PREFIX = "npu_mac"


@dataclass(frozen=True)
class NpuInstruction:
    """The unit for one type of operand. Its name holds all of it, so a program says what it needs to run."""

    dtype: str
    # The type of the arrays: `dtype`, unless that is a block float.
    stored: str
    m: int
    n: int
    k: int
    zero_point: int = 0

    @classmethod
    def named(cls, name: str) -> Self | None:
        if not name.startswith(_PREFIX + "_"):
            return None
        dtype, stored, *numbers = name.removeprefix(_PREFIX + "_").split("_")
        return cls(dtype, stored, *(int(number.replace("minus", "-")) for number in numbers))

    @property
    def name(self) -> str:
        return "_".join(map(str, (_PREFIX, *vars(self).values()))).replace("-", "minus")

    @property
    def types(self) -> tuple[str, str, str]:
        """Of a, b and the accumulator."""
        return self.stored, TYPES[self.stored].weights or self.stored, TYPES[self.stored].accumulator


def unit_type(work: Workload) -> str:
    block_float = getattr(work, "block_float", "none")
    return work.dtype if block_float == "none" else block_float


def unit_for(work: Workload, target: Npu) -> Unit:
    """Rows and pooling never call it, so they take any type. Its tile is still the size of a transfer."""
    return target.units[0] if work.light and work.dtype not in target.types else target.unit(unit_type(work))


def instruction_for(work: Workload, target: Npu) -> NpuInstruction:
    unit = target.unit(unit_type(work))
    return NpuInstruction(unit.dtype, work.dtype, unit.m, unit.n, unit.k, getattr(work, "zero_point", 0))


def intrinsic(work: Workload, target: Npu, sums: str = ACCUMULATOR) -> str:
    """Register the unit for this workload's type, and return the name to `tensorize` with.

    It takes both operands in the scope `L1`, and its accumulator in the scope `sums`.
    """
    return register(f"{instruction_for(work, target).name}.{sums}")


def define(name: str) -> tuple[Any, Any]:
    """The meaning and the implementation of the intrinsic of this name."""
    unit, _, scope = name.partition(".")
    instruction = NpuInstruction.named(unit)
    if instruction is None or instruction.dtype not in TYPES or not scope:
        raise ValueError(name)
    return _meaning_and_call(instruction, scope)


def host_model(instructions: Iterable[NpuInstruction]) -> str:
    """C source that defines each instruction's function."""
    template, parts = Path(__file__).with_name("npu_unit.c").read_text(), []
    for instruction in instructions:
        a, b, accumulator = instruction.types
        macros = {
            "NAME": instruction.name,
            "M": instruction.m,
            "N": instruction.n,
            "K": instruction.k,
            "A": TYPES[a].c_storage,
            "B": TYPES[b].c_storage,
            "WIDE": "int16_t" if accumulator == "int32" else "float",
            "ACCUMULATOR": TYPES[accumulator].c_storage,
            "WIDEN": f"from_{a}" if working_type(a) != a else "",
            "ZERO_POINT": f"({instruction.zero_point})",
            "MANTISSA_BITS": TYPES[instruction.dtype].mantissa if instruction.dtype in BLOCK_FLOATS else 0,
        }
        parts += [f"#undef {macro}\n#define {macro} {value}" for macro, value in macros.items()] + [template]
    return "\n".join(parts)


def _meaning_and_call(instruction: NpuInstruction, scope: str) -> tuple[Any, Any]:
    m, n, k, name = instruction.m, instruction.n, instruction.k, instruction.name
    a_type, b_type, c_type = instruction.types

    def product(a: Any, b: Any) -> Any:
        return (a.astype(c_type) - instruction.zero_point) * b.astype(c_type)

    def address(tile: Any, access: int) -> Any:
        """`access_ptr`, but for bfloat16, whose pointer TVM would widen to float32 while the buffer stays 16 bits."""
        element = T.type_annotation(TYPES[str(tile.ty.dtype.dtype)].cpu_storage)
        return T.tvm_access_ptr(element, tile.data, tile.elem_offset, tile.strides[0] * tile.shape[0], access)

    @T.prim_func(s_tir=True)
    def meaning(a: T.handle, b: T.handle, c: T.handle) -> None:
        A = T.match_buffer(a, (m, k), a_type, offset_factor=1, scope=L1)
        B = T.match_buffer(b, (k, n), b_type, offset_factor=1, scope=L1)
        C = T.match_buffer(c, (m, n), c_type, offset_factor=1, scope=scope)
        with T.sblock("root"):
            T.reads(C[0:m, 0:n], A[0:m, 0:k], B[0:k, 0:n])
            T.writes(C[0:m, 0:n])
            for row, column, k_index in T.grid(m, n, k):
                with T.sblock("update"):
                    i, j, r = T.axis.remap("SSR", [row, column, k_index])
                    C[i, j] = C[i, j] + product(A[i, r], B[r, j])

    @T.prim_func(s_tir=True)
    def call(a: T.handle, b: T.handle, c: T.handle) -> None:
        lda, ldb, ldc = T.int32(), T.int32(), T.int32()
        A = T.match_buffer(a, (m, k), a_type, offset_factor=1, scope=L1, strides=[lda, 1])
        B = T.match_buffer(b, (k, n), b_type, offset_factor=1, scope=L1, strides=[ldb, 1])
        C = T.match_buffer(c, (m, n), c_type, offset_factor=1, scope=scope, strides=[ldc, 1])
        with T.sblock("root"):
            T.reads(C[0:m, 0:n], A[0:m, 0:k], B[0:k, 0:n])
            T.writes(C[0:m, 0:n])
            T.evaluate(T.call_extern("int32", name, address(A, 1), lda, address(B, 1), ldb, address(C, 3), ldc))

    return meaning, call
