"""Run several chips' tasks on the host, one after another.

Every task's result has its own place in one block of memory. A table in C has the copies, transfers among them, and
says which kernel runs next and on what. So the code's size does not grow with the number of tasks.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from tilescout.backends.cpu.linking import end_of_scope, inlined_body
from tilescout.backends.cpu.target import Cpu
from tilescout.backends.npu.model.chips.tasks import Data, Kernel, Region, Task, TaskList
from tilescout.ir.builder import equal, round_up
from tilescout.ir.dtypes import numpy_type
from tilescout.ir.operand import Operand
from tilescout.ir.routine import Step
from tilescout.schedules.cpu.writer import Writer

_SOURCE = """
#include <stdint.h>
#include <string.h>

/* Rows of `size` bytes, along up to three axes. Each pair is of the source and the destination. */
typedef struct { int64_t memory[2], offset[2], size, last[3], step[2][3]; } Copy;
static const Copy copies[] = {%(copies)s};
/* The end of the copies that come before a call, its kernel, and where its arguments start in `offsets`. */
static const int64_t calls[][3] = {%(calls)s};
static const int64_t offsets[] = {%(offsets)s};

int64_t chips_advance(int64_t call, %(parameters)s) {
  char *memories[] = {%(memories)s};
  if (call == 0) memset(memories[%(output)d], 0, %(output_bytes)d);
  for (const Copy *c = copies + (call ? calls[call - 1][0] : 0); c < copies + calls[call][0]; c++)
    for (int64_t i = 0; i <= c->last[0]; i++)
      for (int64_t j = 0; j <= c->last[1]; j++)
        for (int64_t k = 0; k <= c->last[2]; k++) {
          char *at[2];
          for (int s = 0; s < 2; s++)
            at[s] = memories[c->memory[s]] + c->offset[s] + i * c->step[s][0] + j * c->step[s][1] + k * c->step[s][2];
          memcpy(at[1], at[0], c->size);
        }
  return calls[call][1];
}

int64_t chips_offset(int64_t call, int64_t argument) { return offsets[calls[call][2] + argument]; }
"""


@dataclass(frozen=True)
class HostProgram:
    tasks: TaskList
    modules: Mapping[Kernel, Any]
    # The inputs, and then the output.
    operands: Sequence[Operand]

    def write(self, host: Cpu) -> tuple[Any, str]:
        """An IRModule, and the C that it calls."""
        tables, writer = _Tables(self), Writer()
        pointers = [writer.parameter(each).address(0) for each in self.operands]
        memory = writer.scratch("chips", tables.size, "uint8")
        for call in writer.loop("call", len(tables.calls)):
            call = tirx.const(call, "int64") if isinstance(call, int) else call
            kernel = writer.let(
                "kernel", tirx.call_extern("int64", "chips_advance", call, memory.address(0), *pointers)
            )
            for number, module in enumerate(self.modules.values()):
                with writer.when(equal(kernel, number)):
                    arguments = {each.name: each for each in _parameters(module)}
                    offsets = (
                        tirx.call_extern("int64", "chips_offset", call, tirx.const(place, "int64"))
                        for place in range(len(arguments))
                    )
                    places = [memory.address(writer.let("offset", each)) for each in offsets]
                    body = inlined_body(
                        Step(module, "main", arguments, {}), dict(zip(arguments, places, strict=True)), host
                    )
                    with writer.annotated("compute_scope", tvm.ir.StringImm(f"kernel_{number}")):
                        writer.emit(body)
                    writer.emit(end_of_scope())
        writer.emit(end_of_scope())
        return tvm.IRModule({"main": writer.function("main")}), tables.source()


def _parameters(module: Any) -> list[Operand]:
    forms = (each.ty for each in module["main"].params)
    return [Operand(str(place), tuple(map(int, each.shape)), str(each.dtype.dtype)) for place, each in enumerate(forms)]


class _Tables:
    """Memory 0 is the chips', and the operands follow."""

    def __init__(self, program: HostProgram) -> None:
        self._operands, work = program.operands, program.tasks
        self._memories = {each.name: number for number, each in enumerate(program.operands, 1)}
        self._places, self.size = _allocate(work)
        self.copies, self.calls, self.offsets = list[Any](), list[Any](), list[int]()
        kernels = {kernel: number for number, kernel in enumerate(program.modules)}
        for task in work.tasks:
            if task.kernel:
                self.calls.append([len(self.copies), kernels[task.kernel], len(self.offsets)])
                self.offsets += [*map(self._offset, task.inputs), self._places[task]]
            else:
                self._move(task)
        for data, region in work.results:
            self._copy_region(len(program.operands), 0, work.output, region, self._offset(data), into=True)
        self.calls.append([len(self.copies), -1, 0])

    def source(self) -> str:
        names = [f"memory_{number}" for number in range(len(self._operands) + 1)]
        tables = {"copies": self.copies, "calls": self.calls, "offsets": self.offsets or [0]}
        return _SOURCE % {
            **{name: str(rows)[1:-1].translate(str.maketrans("[]", "{}")) for name, rows in tables.items()},
            "parameters": ", ".join(f"char *{name}" for name in names),
            "memories": ", ".join(names),
            "output": len(self._operands),
            "output_bytes": self._operands[-1].bytes,
        }

    def _offset(self, data: Data) -> int:
        return self._places[data.task] + data.start

    def _move(self, task: Task) -> None:
        place = self._places[task]
        if task.array:
            source = (0, self._offset(task.inputs[0])) if task.inputs else (self._memories[task.array.name], 0)
            self._copy_region(*source, task.array, task.region, place, into=False)
            return
        for data in task.inputs:
            self.copies.append([[0, 0], [self._offset(data), place], data.size])
            place += data.size

    def _copy_region(self, memory: int, offset: int, array: Operand, region: Region, place: int, into: bool) -> None:
        """Between a region of an array, and the same elements side by side at `place`."""
        itemsize, padding = numpy_type(array.dtype).itemsize, [1] * (4 - len(region))
        shape, lengths = [*padding, *array.shape], [*padding, *map(len, region)]
        steps = [[itemsize * math.prod(sizes[axis + 1 :]) for axis in range(4)] for sizes in (shape, lengths)]
        offset += sum(span.start * step for span, step in zip(region, steps[0][len(padding) :], strict=True))
        order, last = slice(None, None, -1 if into else 1), [each - 1 for each in lengths[:3]]
        outer = [each[:3] for each in steps]
        self.copies.append([[memory, 0][order], [offset, place][order], itemsize * lengths[3], last, outer[order]])


def _allocate(work: TaskList) -> tuple[dict[Task, int], int]:
    """Each result's offset, and the bytes in all. A result that is read no more leaves its place to one of its size."""
    last_reader: dict[Task, Task | None] = {data.task: task for task in work.tasks for data in task.inputs}
    last_reader |= {data.task: None for data, _ in work.results}
    places, free, size = dict[Task, int](), defaultdict[int, list[int]](list), 0
    for task in work.tasks:
        if free[task.size]:
            places[task] = free[task.size].pop()
        else:
            places[task], size = size, size + round_up(task.size, 64)
        for each in dict.fromkeys(itertools.chain((data.task for data in task.inputs), [task])):
            if last_reader.get(each, task) is task:
                free[each.size].append(places[each])
    return places, size
