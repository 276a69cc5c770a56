"""Run a CUDA program's TensorIR without a GPU: every thread of a launch in lock step, as NumPy vectors.

It checks indices, alignment, fragment layouts and when asynchronous copies land. Races between warps are left to
compute-sanitizer. It knows the instructions of the simt and mma families, and not Hopper's own.
"""

import math
import operator
import re

import numpy as np
from scipy.special import erf

from tilescout.deploy.cuda.launch_plan import LaunchPlan
from tilescout.ir.dtypes import numpy_type
from tilescout.schedules.cuda.common.writer import PLAN

PTX_TYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "s8": "int8", "u8": "uint8", "s32": "int32"}
PTX_TYPES["e4m3"] = "float8_e4m3fn"
BINARY = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "Mod": np.fmod,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": np.minimum,
    "Max": np.maximum,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "EQ": operator.eq,
    "NE": operator.ne,
    "And": operator.and_,
    "Or": operator.or_,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "LShift": operator.lshift,
    "RShift": operator.rshift,
}
FUNCTIONS = {"fabs": np.abs, "erf": erf, "likely": lambda value: value}
# Each array starts this many bits above the last, so that an address names its array.
SPACING = 40
# Memory that nothing has written reads as NaN.
POISON = 0xFF


def run(program, work, inputs, sizes=None):
    plan = LaunchPlan.from_text(program.module.attrs[PLAN])
    memories = {name: np.ascontiguousarray(array).reshape(-1).view(np.uint8) for name, array in inputs.items()}
    counters = [name for name in plan.workspaces if "counters" in name]
    memories |= {name: np.full(size, POISON * (name not in counters), "u1") for name, size in plan.workspaces.items()}
    memories["out"] = np.full(work.output.bytes, POISON, np.uint8)
    for name, (shape, dtype) in plan.prepared.items():
        memories[f"{name}_prepared"] = np.full(math.prod(shape) * numpy_type(dtype).itemsize, POISON, np.uint8)
    with np.errstate(all="ignore"):
        for stage in sorted(plan.stages, reverse=True):
            for launch in plan.launches(stage, sizes or {}):
                Grid(program.module[launch.kernel], launch, memories)
    assert not any(memories[name].any() for name in counters), "a counter is not left at zero for the next call"
    return memories["out"].view(numpy_type(work.output.dtype)).reshape(work.output.shape)


def dtype_of(node):
    return np.dtype(str(node.ty.dtype))


class Grid:
    """Each node is translated once, to a function of the mask of active threads."""

    def __init__(self, function, launch, memories):
        self.block, self.thread = np.divmod(
            np.arange(launch.grid[0] * launch.block[0], dtype=np.int32), launch.block[0]
        )
        self.arrays = [memories.get(name) for name in launch.arguments]
        self.shared = np.full((launch.grid[0], launch.shared_bytes), POISON, np.uint8)
        self.groups = [[]]
        self.cells = {}
        self.pass_arguments(function, launch)
        self.translate(function.body)(np.ones(self.thread.size, bool))

    def pass_arguments(self, function, launch):
        for number, (parameter, given) in enumerate(zip(function.params, launch.arguments, strict=True)):
            self.cell(parameter)[0] = np.int32(given) if isinstance(given, int) else np.uint64(number + 1 << SPACING)

    def cell(self, variable):
        return self.cells.setdefault(hash(variable), [None])

    def translate(self, node):
        kind = type(node).__name__
        if kind in BINARY:
            function, a, b = BINARY[kind], self.translate(node.a), self.translate(node.b)
            return lambda mask: function(a(mask), b(mask))
        return getattr(self, kind)(node)

    def everyone(self, value):
        return np.ascontiguousarray(np.broadcast_to(value, self.thread.shape))

    def locate(self, space, address, size, mask):
        """The array, and the index of the `size` bytes that each active thread accesses."""
        address = self.everyone(address)[mask].astype(np.int64)
        assert not (address % size).any(), f"a misaligned access of {size} bytes"
        array = self.shared
        if space == "global" and address.size:
            number = int(address[0] + (1 << SPACING - 1) >> SPACING)
            array, address = self.arrays[number - 1], address - (number << SPACING)
        assert ((address >= 0) & (address + size <= array.shape[-1])).all(), f"outside {space} memory"
        places = address[:, None] + np.arange(size)
        return array, (self.block[mask, None], places) if array is self.shared else places

    def read(self, space, address, size, mask):
        address = np.broadcast_to(address, mask.shape)
        if space == "global" and len(owners := np.unique(address[mask] >> SPACING)) > 1:
            return sum(self.read(space, address, size, mask & (address >> SPACING == each)) for each in owners)
        array, places = self.locate(space, address, size, mask)
        loaded = np.zeros((mask.size, size), np.uint8)
        loaded[mask] = array[places]
        return loaded

    def write(self, space, address, data, mask):
        array, places = self.locate(space, address, data.shape[1], mask)
        array[places] = data[mask]

    def bytes_of(self, values):
        return np.concatenate([self.everyone(each)[:, None].view(np.uint8) for each in values], axis=1)

    def IntImm(self, node):
        value = dtype_of(node).type(node.value)
        return lambda mask: value

    FloatImm = IntImm

    def Var(self, node):
        cell = self.cell(node)
        return lambda mask: cell[0]

    def Cast(self, node):
        value, dtype = self.translate(node.value), dtype_of(node)
        return lambda mask: value(mask).astype(dtype)

    def Not(self, node):
        value = self.translate(node.a)
        return lambda mask: ~value(mask)

    def Select(self, node):
        parts = [self.translate(each) for each in (node.condition, node.true_value, node.false_value)]
        return lambda mask: np.where(*(each(mask) for each in parts))

    def TensorLoad(self, node):
        cell, place, dtype = self.cell(node.source), self.translate(node.indices[0]), dtype_of(node)
        if node.source.scope() == "local":
            return lambda mask: cell[0][int(place(mask))].copy()
        size = dtype.itemsize
        return lambda mask: self.read("global", int(cell[0]) + size * np.int64(place(mask)), size, mask).view(dtype)[
            :, 0
        ]

    def setter(self, buffer, index):
        cell, place = self.cell(buffer), self.translate(index)
        if buffer.scope() == "local":
            return lambda value, mask: np.copyto(cell[0][int(place(mask))], value.view(cell[0].dtype), where=mask)
        return lambda value, mask: self.write(
            "global", int(cell[0]) + value.itemsize * np.int64(place(mask)), self.bytes_of([value]), mask
        )

    def Call(self, node):
        name = node.op.name.rpartition(".")[2]
        if name == "func_call":
            return Instruction(self, node)
        if name == "call_pure_extern":  # the start of shared memory
            return lambda mask: np.int32(0)
        parts = [self.translate(each) for each in node.args]
        if name == "reinterpret":
            return lambda mask: parts[0](mask).view(dtype_of(node))
        if name == "if_then_else":
            return lambda mask: np.where(holds := parts[0](mask), parts[1](mask & holds), parts[2](mask & ~holds))
        return lambda mask: FUNCTIONS[name](*(each(mask) for each in parts))

    def SeqStmt(self, node):
        statements = [self.translate(each) for each in node.seq]
        return lambda mask: [each(mask) for each in statements]

    def Evaluate(self, node):
        return self.translate(node.value)

    def AttrStmt(self, node):
        axes = {"threadIdx.x": self.thread, "blockIdx.x": self.block}
        self.cell(node.node.var)[0] = axes.get(node.node.thread_tag, np.int32(0))
        return self.translate(node.body)

    def Bind(self, node):
        cell, value = self.cell(node.var), self.translate(node.value)
        return lambda mask: cell.__setitem__(0, value(mask))

    def DeclBuffer(self, node):
        self.cell(node.buffer)[0] = self.cell(node.data)[0]
        return lambda mask: None

    def AllocBuffer(self, node):
        if node.buffer.scope() == "local":
            dtype = np.dtype(str(node.buffer.ty.dtype.dtype))
            shape = (int(node.buffer.ty.shape[0]), self.thread.size * dtype.itemsize)
            self.cell(node.buffer)[0] = np.full(shape, POISON, np.uint8).view(dtype)
        return lambda mask: None

    def BufferStore(self, node):
        store, value = self.setter(node.buffer, node.indices[0]), self.translate(node.value)
        return lambda mask: store(value(mask), mask)

    def IfThenElse(self, node):
        condition, then = self.translate(node.condition), self.translate(node.then_case)
        otherwise = self.translate(node.else_case) if node.else_case is not None else lambda mask: None

        def branch(mask):
            holds = condition(mask)
            for arm, active in ((then, mask & holds), (otherwise, mask & ~holds)):
                if active.any():
                    arm(active)

        return branch

    def For(self, node):
        cell, (start, extent, body) = self.cell(node.loop_var), map(self.translate, (node.min, node.extent, node.body))
        step = (lambda mask: np.int32(1)) if node.step is None else self.translate(node.step)

        def repeat(mask):
            cell[0] = start(mask)
            stop = cell[0] + extent(mask)
            while (active := mask & (cell[0] < stop)).any():
                body(active)
                cell[0] = cell[0] + step(mask)

        return repeat


class Instruction:
    """One line of PTX, read back from the helper that holds it."""

    def __init__(self, grid, node):
        _, *arguments, source = node.args
        self.text = re.search(r'asm(?: volatile)?\("(.*?)"', source.value)[1]
        self.grid, self.parts = grid, self.text.split()[0].rstrip(";").split(".")
        written = len(re.findall(r'"[=+]\w"\((?!result)', source.value))
        self.outputs = [grid.setter(each.source, each.indices[0]) for each in arguments[:written]]
        self.operands = [grid.translate(each) for each in arguments]
        self.dtype = dtype_of(node) if "result" in source.value else None

    def __call__(self, mask):
        values = [self.grid.everyone(each(mask)) for each in self.operands]
        result = getattr(self, self.parts[0])(mask, *values)
        if self.dtype is not None:
            return result.view(self.dtype)
        for number, store in enumerate(self.outputs):
            store(np.ascontiguousarray(result).view(np.uint32)[:, number], mask)

    def whole_warps(self, mask):
        assert (mask.reshape(-1, 32) == mask[::32, None]).all(), f"part of a warp runs {self.text}"

    def bar(self, mask):
        self.whole_warps(mask)

    griddepcontrol = barrier = bar

    def mov(self, mask, value):
        return value

    def rcp(self, mask, value):
        return 1 / value

    def ex2(self, mask, value):
        return np.exp2(value)

    def tanh(self, mask, value):
        return np.tanh(value)

    def max(self, mask, a, b):
        return np.fmax(a, b)

    def min(self, mask, a, b):
        return np.fmin(a, b)

    def lop3(self, mask, a, b, c):
        table = int(self.text.split()[-1].rstrip(";"))
        terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8))
        return np.bitwise_or.reduce([term for row, term in enumerate(terms) if table >> row & 1])

    def fma(self, mask, *pairs):
        half = numpy_type(PTX_TYPES[self.parts[-1].removesuffix("x2")])
        a, b, c = (each.view(half).astype(float) for each in pairs)
        return (a * b + c).astype(half)

    def cvt(self, mask, *values):
        to, source = (numpy_type(PTX_TYPES[each.removesuffix("x2")]) for each in self.parts[-2:])
        return self.grid.bytes_of([each.view(source).astype(to) for each in values[::-1]]).view(self.dtype)[:, 0]

    def shfl(self, mask, value):
        self.whole_warps(mask)
        return value[np.arange(value.size) ^ int(self.text.split(", ")[2])]

    def ld(self, mask, *values):
        if self.dtype is not None:
            return self.grid.read(self.parts[1], values[-1], self.dtype.itemsize, mask).view(self.dtype)[:, 0]
        return self.grid.read(self.parts[1], values[-1], 4 * len(self.outputs), mask)

    def st(self, mask, address, *words):
        self.grid.write(self.parts[1], address, self.grid.bytes_of(words)[:, : 2 if "b16" in self.parts else 16], mask)

    def red(self, mask, address, value):
        array, places = self.grid.locate("global", address, 4, mask)
        np.maximum.at(array.view(np.int32), places[:, 0] // 4, value[mask])

    def cp(self, mask, destination=None, source=None, size=16):
        """A copy poisons its destination at once and lands only when it is waited for: both extremes of its timing."""
        grid = self.grid
        if self.parts[2] == "commit_group":
            grid.groups.append([])
        elif self.parts[2] == "wait_group":
            while len(grid.groups) - 1 > int(self.text.split()[1].rstrip(";")):
                for copy in grid.groups.pop(0):
                    grid.write("shared", *copy)
        else:
            data = grid.read("global", source, 16, mask & (size > 0))
            grid.write("shared", destination, np.full_like(data, POISON), mask)
            grid.groups[-1].append((destination, data, mask))

    def ldmatrix(self, mask, *values):
        self.whole_warps(mask)
        matrices = self.grid.read("shared", values[-1], 16, mask).view(np.uint16).reshape(-1, 4, 8, 8)
        matrices = matrices.swapaxes(2, 3) if "trans" in self.parts else matrices
        return matrices.reshape(-1, 4, 32, 2).swapaxes(1, 2).reshape(-1, 8)

    def mma(self, mask, *values):
        self.whole_warps(mask)
        sums, left, right = (numpy_type(PTX_TYPES[each]) for each in self.parts[-4:-1])

        def words(registers, dtype, *shape):
            """By warp, lane // 4, lane % 4, the register's number in `shape`, and the place in the register."""
            return self.grid.bytes_of(registers).view(dtype).reshape(mask.size // 32, 8, 4, *shape, -1).astype(float)

        products = np.einsum("wgqhle,wnqhe->wgln", words(values[4:8], left, 2, 2), words(values[8:], right, 2))
        products = products.reshape(-1, 8, 2, 4, 2).swapaxes(2, 3)
        return (words(values[:4], sums, 2) + products).astype(sums).reshape(-1, 4)
