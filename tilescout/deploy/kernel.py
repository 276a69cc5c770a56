"""A compiled kernel as a Python callable."""

import copy
import operator
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tilescout.deploy import arrays, host
from tilescout.deploy.archive import Archive
from tilescout.deploy.artifact import Artifact
from tilescout.deploy.cpu import runtime
from tilescout.errors import ArchiveError, OperandError, TargetError, suggest
from tilescout.ir.dtypes import numpy_type
from tilescout.ir.operand import Operand
from tilescout.ir.sizes import Size, symbols_of

# A kernel with ranged sizes remembers how to call its code at this many of them.
_MOST_SHAPES = 4096
_SHAPE = operator.attrgetter("shape")


class Kernel:
    """A compiled kernel. Get one from `tilescout.build` or `tilescout.deploy.load`, and call it with its operands."""

    def __init__(self, artifact: Artifact, about: dict[str, Any], threads: int | None = None) -> None:
        self._artifact = artifact
        self._about = about
        self.threads = artifact.threads if threads is None else host.thread_count(threads)
        self._runnable = artifact.architecture == host.architecture() and host.cpu_features() >= {*artifact.features}
        self._library = self._load() if self._runnable else None
        self._main = self._library["main"] if self._library is not None else None
        self._prepared = {operand.name: operand for operand in artifact.prepared}
        self._set_shapes(artifact)
        self._set_constants({})

    @staticmethod
    def create(artifact: Artifact, about: dict[str, Any], threads: int | None = None) -> "Kernel":
        """A kernel of the class that suits the artifact's device."""
        if artifact.device == "cuda":
            from tilescout.deploy.cuda.kernel import CudaKernel

            return CudaKernel(artifact, about, threads)
        return Kernel(artifact, about, threads)

    @staticmethod
    def from_archive(archive: Archive, threads: int | None) -> "Kernel":
        try:
            artifact = Artifact.from_json(archive.content["artifact"], archive.library)
            kernel = Kernel.create(artifact, archive.content["about"], threads)
        except (KeyError, TypeError, RuntimeError, AttributeError) as error:
            raise ArchiveError(f"The file's kernel cannot be loaded ({error}). Export it again.") from None
        kernel._set_constants(archive.constants)
        return kernel

    @property
    def workload(self) -> str:
        """The workload that it computes, as text."""
        return self._about["workload"]

    @property
    def origin(self) -> str:
        """Where the schedule came from: "tuned", "transferred", "default", or "given" by the caller."""
        return self._about["origin"]

    @property
    def family(self) -> str:
        """The name of the schedule's family."""
        return self._about["family"]

    @property
    def knobs(self) -> dict[str, Any]:
        """The value of each of the family's knobs."""
        return dict(self._about["knobs"])

    @property
    def checked(self) -> str:
        """How the kernel was checked against the reference."""
        return self._about["checked"]

    @property
    def operands(self) -> tuple[str, ...]:
        """The names of the operands that a call takes, in order."""
        return tuple(operand.name for _, operand, _ in self._unbound)

    def __repr__(self) -> str:
        return f"<Kernel ({', '.join(self.operands)}) {self.workload}: {self.origin} {self.family} {self.knobs}>"

    def __call__(self, *values: Any, out: Any = None, **named: Any) -> Any:
        """Run the kernel, and return its result: an array, or a tuple of them for a function with several outputs.

        Parameters
        ----------
        *values
            The operands in the order of `operands`: NumPy arrays or DLPack tensors.
        out : array or tuple, optional
            An array to write the result to, or a tuple with one for each output. By default a new one is made.
        **named
            The operands by name.
        """
        if named or len(values) != len(self._unbound):
            values = self._in_order(values, named)
        kernel = self._for_shapes_of(values) if self._ranged else self
        if self._artifact.more_outputs:
            return kernel._run_several(values, self._each_out(out))
        return kernel._run(values, out)

    def bind(self, **constants: Any) -> Self:
        """A new kernel that holds some operands, and takes only the rest.

        Parameters
        ----------
        **constants
            Operands by name, usually weights. Each is copied, and packed once into the kernel's layout.
        """
        free = {operand.name: operand for _, operand, _ in self._unbound}
        stored = dict(self._constants)
        for name, value in constants.items():
            if name not in free:
                raise OperandError(f"There is no operand {name} to bind. {suggest(name, free)}")
            if ranged := symbols_of(free[name].shape):
                raise OperandError(f"Operand {name} gives {ranged[0]} at each call, and cannot be bound.")
            if free[name].bounds and free[name].dtype == "int32":
                raise OperandError(f"Operand {name} holds indices that are checked on every call, and cannot be bound.")
            if free[name].bounds:
                arrays.require_bounds({free[name]: self._readable(value, free[name])})
            stored[name] = self._laid_out(value, free[name])
        bound = copy.copy(self)
        bound._set_constants(stored)
        return bound

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the kernel and its bound operands as one .tsk file, which `tilescout.deploy.load` opens.

        Parameters
        ----------
        path : path
            The file to write. One that exists is replaced.
        """
        artifact = self._artifact
        content = {"artifact": artifact.to_json(), "about": self._about}
        machine = artifact.architecture, artifact.features
        Archive("kernel", content, artifact.library, self._constants, *machine).write(path)

    def _load(self) -> Any:
        return runtime.load_library(self._artifact.library)

    def _as_argument(self, array: np.ndarray) -> Any:
        """A constant as a tensor in the memory that the kernel reads."""
        return arrays.as_tensor(array)

    def _set_shapes(self, artifact: Artifact) -> None:
        self._artifact, self._ranged = artifact, any(isinstance(each, Size) for each in artifact.sizes.values())
        self._output_shape, self._output_type = artifact.output.shape, numpy_type(artifact.output.dtype)
        given = artifact.sizes and not self._ranged
        self._size_arguments = [self._as_argument(np.array([*artifact.sizes.values()], np.int64))] if given else []

    def _for_shapes_of(self, values: tuple[Any, ...]) -> Self:
        """A kernel of fixed sizes that shares this one's code and constants."""
        try:
            return self._by_shapes[tuple(map(_SHAPE, values))]
        except (KeyError, AttributeError, TypeError):
            shapes = tuple(map(arrays.shape_of, values, self.operands))
        if (fixed := self._by_shapes.get(shapes)) is None:
            sizes = arrays.read_sizes([operand for _, operand, _ in self._unbound], shapes)
            fixed = copy.copy(self)
            fixed._set_shapes(self._artifact.at(sizes))
            Kernel._set_constants(fixed, self._constants)
            if len(self._by_shapes) >= _MOST_SHAPES:
                self._by_shapes.clear()
            self._by_shapes[shapes] = fixed
        return fixed

    def _set_constants(self, constants: dict[str, np.ndarray]) -> None:
        """Precompute what every call needs: the bound arguments, and the positions of the unbound ones."""
        inputs = self._artifact.inputs
        self._constants = constants
        self._by_shapes: dict[tuple[tuple[int, ...], ...], Self] = {}
        self._arguments = [
            self._as_argument(constants[each.name]) if each.name in constants else None for each in inputs
        ]
        self._unbound = [
            (position, each, numpy_type(each.dtype))
            for position, each in enumerate(inputs)
            if each.name not in constants
        ]
        self._bounded = [operand for _, operand, _ in self._unbound if operand.bounds]

    def _in_order(self, values: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        names = self.operands
        signature = f"This kernel takes ({', '.join(names)})"
        if len(values) > len(names):
            raise OperandError(f"{signature}, and got {len(values)} operands.")
        for name in named:
            if name not in names[len(values) :]:
                raise OperandError(f"{signature}: operand {name} is unknown, bound or given twice.")
        if missing := [name for name in names[len(values) :] if name not in named]:
            raise OperandError(f"{signature}: operand {missing[0]} is missing.")
        return (*values, *(named[name] for name in names[len(values) :]))

    def _function(self, name: str) -> Any:
        if self._library is None:
            wanted = " ".join((self._artifact.architecture, *self._artifact.features))
            raise TargetError(f"This kernel was compiled for another CPU ({wanted}). Export it, and run it there.")
        return self._library[name]

    def _readable(self, value: Any, operand: Operand) -> np.ndarray:
        return arrays.as_numpy(value, operand)

    def _laid_out(self, value: Any, operand: Operand) -> np.ndarray:
        """A private copy of an operand, packed into the layout that `main` reads."""
        array = arrays.dense(arrays.as_numpy(value, operand))
        form = self._prepared.get(operand.name, operand)
        result = arrays.aligned_empty(form.shape, form.dtype)
        if form is operand:
            result[...] = array
        else:
            prepare = self._function(f"prepare_{operand.name}")
            runtime.use_threads(self.threads)
            prepare(arrays.as_tensor(array), arrays.as_tensor(result))
        return result

    def _packed(self, array: np.ndarray, operand: Operand) -> np.ndarray:
        """An operand that is laid out ahead, in that layout and in the host's memory."""
        return self._laid_out(array, operand)

    def _run(self, values: tuple[Any, ...], out: Any) -> Any:
        main = self._main or self._function("main")
        arguments = self._arguments.copy()
        destination = None if out is None else arrays.as_destination(out, self._artifact.output)
        # Compiled code assumes a dense output that overlaps no input.
        direct = destination is not None and destination.flags.carray and destination.dtype.isnative
        for (position, operand, dtype), array in zip(self._unbound, values):  # noqa: B905  (strict costs 0.3 microseconds)
            if operand.name in self._prepared:
                array = self._laid_out(array, operand)
            elif type(array) is not np.ndarray or array.shape != operand.shape or array.dtype is not dtype:
                array = arrays.as_numpy(array, operand)
            direct = direct and not np.may_share_memory(destination, array)
            arguments[position] = arrays.as_argument(array)
        if self._bounded:
            given = dict(zip(self.operands, values, strict=True))
            arrays.require_bounds({each: arrays.as_numpy(given[each.name], each) for each in self._bounded})

        result = destination if destination is not None and direct else np.empty(self._output_shape, self._output_type)
        if self._artifact.threads > 1:
            runtime.use_threads(self.threads)
        main(*arguments, arrays.as_argument(result), *self._size_arguments)
        if destination is None:
            return result
        if not direct:
            destination[...] = result
        return out

    def _run_several(self, values: tuple[Any, ...], outs: Sequence[Any]) -> tuple[Any, ...]:
        main, arguments, taken = self._main or self._function("main"), self._arguments.copy(), []
        for (position, operand, dtype), array in zip(self._unbound, values, strict=True):
            if operand.name in self._prepared:
                array = self._laid_out(array, operand)
            elif type(array) is not np.ndarray or array.shape != operand.shape or array.dtype is not dtype:
                array = arrays.as_numpy(array, operand)
            arguments[position] = arrays.as_argument(array)
            taken.append(array)
        results, copies = list[np.ndarray](), []
        for out, output in zip(outs, self._artifact.outputs, strict=True):
            result = None if out is None else arrays.as_destination(out, output)
            if result is None or not _is_direct(result, (*taken, *results)):
                destination, result = result, np.empty(output.shape, numpy_type(output.dtype))
                copies += [] if destination is None else [(destination, result)]
            results.append(result)
        if self._artifact.threads > 1:
            runtime.use_threads(self.threads)
        main(*arguments, *map(arrays.as_argument, results), *self._size_arguments)
        for destination, result in copies:
            destination[...] = result
        return tuple(result if out is None else out for out, result in zip(outs, results, strict=True))

    def _each_out(self, out: Any) -> Sequence[Any]:
        names = [each.name for each in self._artifact.outputs]
        if out is not None and not (isinstance(out, tuple | list) and len(out) == len(names)):
            raise OperandError(
                f"This kernel writes ({', '.join(names)}), so out must be a tuple of {len(names)} arrays."
            )
        return out or [None] * len(names)


def _is_direct(destination: np.ndarray, others: Sequence[np.ndarray]) -> bool:
    """Compiled code assumes a dense output that overlaps no other operand."""
    dense = destination.flags.carray and destination.dtype.isnative
    return dense and not any(np.may_share_memory(destination, each) for each in others)
