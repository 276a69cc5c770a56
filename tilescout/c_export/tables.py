"""An execution plan as the tables that plan.h declares."""

import math
from collections.abc import Iterable, Sequence

import tvm_ffi

from tilescout.c_export.contents import Contents
from tilescout.c_export.names import MARK, quoted, symbol_prefix
from tilescout.c_export.weights import WeightsFile
from tilescout.deploy.dimensions import Dimensions
from tilescout.deploy.execution_plan import Step, TensorSlot
from tilescout.ir.sizes import Extent, Size, Symbol, highest, symbols_of


def tables_source(contents: Contents, weights: WeightsFile, name: str) -> str:
    return _Tables(contents, weights).source(name)


class _Tables:
    def __init__(self, contents: Contents, weights: WeightsFile) -> None:
        self._contents, self._plan, self._weights = contents, contents.plan, weights
        self._dimensions = Dimensions(self._plan)
        self._prefixes = {library: symbol_prefix(number) for number, library in enumerate(contents.objects)}
        self._memories = {memory: number for number, memory in enumerate([*weights.offsets, *self._plan.buffers])}
        # These fill as they are asked for.
        self._slots: dict[TensorSlot, int] = {}
        self._starts: dict[tuple[Extent, ...], int] = {}
        self._values: list[Extent] = []

    def source(self, name: str) -> str:
        plan, contents = self._plan, self._contents
        tables = [f".{field} = {{{len(rows)}, {_array(kind, rows)}}}" for field, kind, rows in self._tables()]
        checksum = (f"{each}u" for each in self._weights.checksum)
        fields = [plan.threads, int(contents.in_place), self._weights.bytes, *checksum, *tables]
        functions = dict.fromkeys(map(self._function, (*plan.setup, *plan.steps)))
        lines = [
            '#include "interface.h"',
            f"__attribute__((used)) static const char mark[] = {quoted(MARK)};",
            f"#define SESSION {name}",
            f"#define API(function) {name}_##function",
            # C has no empty arrays.
            f"enum {{ MEMORIES = {len(self._memories) + 1}, DIMENSIONS = {len(self._dimensions.ranges) + 1},",
            f"VALUES = {len(self._values) + 1} }};",
            *(f"int {each}(void *, const TVMFFIAny *, int32_t, TVMFFIAny *);" for each in functions),
            f"static const Plan plan = {_braced(*fields)};",
            "static void evaluate(const int64_t *sizes, int64_t *values) {",
            *(f"values[{at}] = {self._formula(each)};" for at, each in enumerate(self._values)),
            "}\n",
        ]
        return "\n".join(lines)

    def _tables(self) -> list[tuple[str, str, Sequence[object]]]:
        """Each one's field in `Plan`, its type and its rows. The slots come last, since the others add to them."""
        plan, slot, at = self._plan, self._slot, self._at
        inputs, dimensions = [each.name for each in plan.inputs], list(self._dimensions.ranges)
        axes = [_braced(inputs.index(name), axis, dimensions.index(of)) for name, axis, of in self._dimensions.axes]
        guards = [_braced(slot(indices), at(-extent, extent - 1), -1) for indices, extent in plan.guards]
        copies = [_braced(slot(before), slot(after)) for before, after in plan.state if before.memory != after.memory]
        return [
            ("features", "char *const", list(map(quoted, self._contents.features))),
            ("memories", "Memory", list(self._memory_rows())),
            ("inputs", "int", list(map(slot, plan.inputs))),
            ("outputs", "int", list(map(slot, plan.outputs))),
            ("setup", "Step", list(map(self._step_row, plan.setup))),
            ("steps", "Step", list(map(self._step_row, plan.steps))),
            ("dimensions", "Dimension", list(self._dimension_rows())),
            ("axes", "Axis", axes),
            ("conditions", "Condition", [_braced(quoted(words), at(margin)) for margin, words in plan.conditions]),
            ("bounds", "Guard", list(self._bound_rows())),
            ("guards", "Guard", guards),
            ("copies", "Copy", copies),
            ("slots", "Slot", list(map(self._slot_row, self._slots))),
        ]

    def _memory_rows(self) -> Iterable[str]:
        yield from (_braced("WEIGHT", 0, offset) for offset in self._weights.offsets.values())
        own, caches = self._plan.own_buffers, {before.memory for before, _ in self._plan.state}
        for name, size in self._plan.buffers.items():
            yield _braced("CACHE" if name in caches else "BUFFER" if name in own else "PACKED", size)

    def _dimension_rows(self) -> Iterable[str]:
        growth = self._plan.growth
        kept = {each.name: each.size for each in symbols_of([before.shape for before, _ in self._plan.state])}
        for name, limits in self._dimensions.ranges.items():
            after = self._at(growth.get(name, kept[name])) if name in kept else -1
            yield _braced(quoted(name), *limits, int(name in growth), after)

    def _bound_rows(self) -> Iterable[str]:
        inputs: dict[str | None, int] = {each.name: self._slot(each) for each in self._plan.inputs}
        for each in self._plan.inputs:
            if bounds := each.bounds:
                limits = self._at(bounds.lowest, bounds.highest, bounds.step)
                yield _braced(inputs[each.name], limits, inputs.get(bounds.upto, -1))

    def _step_row(self, step: Step) -> str:
        slots = _array("int", list(map(self._slot, step.arguments)))
        sizes = len(step.sizes), self._at(*step.sizes.values())
        return _braced(quoted(step.about["name"]), self._function(step), len(step.arguments), slots, *sizes)

    def _slot_row(self, slot: TensorSlot) -> str:
        dtype, shape = tvm_ffi.dtype(slot.dtype), list(map(highest, slot.shape))
        layout = _array("int64_t", [*shape, *(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))])
        element = quoted(slot.dtype), _braced(int(dtype.type_code), dtype.bits, 1)
        place = self._memories[slot.memory], len(shape), self._at(*slot.shape)
        return _braced(quoted(slot.name), *element, *place, layout)

    def _function(self, step: Step) -> str:
        return self._prefixes[step.library] + step.function

    def _slot(self, slot: TensorSlot) -> int:
        return self._slots.setdefault(slot, len(self._slots))

    def _at(self, *sizes: Extent) -> int:
        """Where these lie in `values`, one after another."""
        if sizes not in self._starts:
            self._starts[sizes] = len(self._values)
            self._values += sizes
        return self._starts[sizes]

    def _formula(self, size: Extent) -> str:
        if isinstance(size, Size):
            products = ((multiple, *factors) for factors, multiple in size.terms.items())
            return " + ".join(" * ".join(map(self._formula, each)) for each in products)
        if isinstance(size, Symbol):
            return f"sizes[{list(self._dimensions.ranges).index(size.name)}]"
        if hasattr(size, "kind"):
            return f"size_{size.kind}({self._formula(size.first)}, {self._formula(size.second)})"
        return str(int(size))


def _braced(*fields: object) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"


def _array(kind: str, rows: Sequence[object]) -> str:
    return f"(const {kind}[]){_braced(*rows)}\n" if rows else "0"
