"""A region as a callable, which builds a model for the weights and the sizes that it meets."""

import ctypes
import functools
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from tilescout.deploy.cpu import runtime
from tilescout.errors import BuildError, LogError, ModelError, TuningError
from tilescout.ir.sizes import symbol
from tilescout.torch_backend.build import Build
from tilescout.torch_backend.convert import Sizes
from tilescout.torch_backend.lowering import GraphCompiler
from tilescout.torch_backend.options import Options
from tilescout.torch_backend.partition import tensors_of
from tilescout.torch_backend.report import Report
from tilescout.torch_backend.weights import Watch, can_watch

# For one set of weights. Each build has its own copy of them.
_MOST_BUILDS = 8
# A bound up to this is taken as one that the user or the model set, and so is worth covering at once.
_WIDEST_RANGE = 4096
# Relative to a result's norm. They allow for TF32 and for rounding that adds up, and catch a wrong layer.
_TOLERANCES = {torch.bfloat16: 0.25, torch.float16: 0.1, torch.float32: 0.02}

Bounds = Mapping[str, tuple[float, float]]


@dataclass
class _Instance:
    """Dynamo uses one graph for every module of a class. This is what belongs to one of them."""

    # The places of the arguments that it takes as constants.
    constants: Sequence[int]
    watch: Watch
    # Those that had changed in the last call.
    changed: frozenset[int] = frozenset()
    builds: list[Build] = field(default_factory=list)
    # Sizes at which PyTorch runs the region.
    refused: list[Mapping[str, int]] = field(default_factory=list)

    def serving(self, sizes: Mapping[str, int]) -> Build | None:
        return next((each for each in self.builds if each.serves(sizes)), None)

    def untouched(self, given: Sequence[Any]) -> bool:
        return not self.changed and self.watch.untouched([given[place] for place in self.constants])


class Region(torch.nn.Module):
    """It takes the submodule's arguments, and then the value of each symbol in `bounds`."""

    def __init__(
        self,
        module: GraphModule,
        constants: Sequence[int],
        bounds: Bounds,
        device: torch.device,
        options: Options,
        report: Report,
    ) -> None:
        super().__init__()
        self._module, self._constants, self._bounds = module, constants, bounds
        self._device, self._options, self._report = device, options, report
        self._on_gpu = device.type == "cuda"
        self._count = len(module.graph.find_nodes(op="placeholder"))
        self._compile = GraphCompiler(device, options)
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._parameter_places: list[int] | None = None
        self._layers: list[dict[str, Any]] = []
        self._takes_ranges, self._lock = True, threading.Lock()
        report.regions.append(self._layers)

    def forward(self, *arguments: Any) -> Any:
        given, sizes = arguments[: self._count], dict(zip(self._bounds, arguments[self._count :], strict=True))
        # A model is a CUDA graph itself, and cannot be launched into the capture of another.
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            return self._module(*given)
        # A GPU starts at once, and the weights are checked while it works.
        if self._on_gpu and (instance := self._instances.get(self._key(given))) and (build := instance.serving(sizes)):
            results = build(given, sizes, functools.partial(instance.untouched, given))
            if results is not None:
                return results
        with self._lock:
            build = self._build_for(given, sizes)
        results = build and self._run(build, given, sizes)
        return self._module(*given) if results is None else results

    def _run(self, build: Build, given: Sequence[Any], sizes: Mapping[str, int]) -> Any:
        if self._on_gpu or build.model.threads != torch.get_num_threads():
            return build(given, sizes)
        with runtime.openmp_threads(_openmp_entry()):
            return build(given, sizes)

    def _parameters_of(self, given: Sequence[Any]) -> Iterator[torch.Tensor]:
        if self._parameter_places is None:
            self._parameter_places = [
                place for place in self._constants if isinstance(given[place], torch.nn.Parameter)
            ]
        return map(given.__getitem__, self._parameter_places)

    def _key(self, given: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(id, self._parameters_of(given)))

    def _instance_for(self, given: Sequence[Any]) -> _Instance:
        key = self._key(given)
        if (instance := self._instances.get(key)) is None:
            for parameter in self._parameters_of(given):
                weakref.finalize(parameter, _forget, weakref.ref(self), key).atexit = False
            constants, changed = self._constants, frozenset[int]()
        else:
            numbers = instance.watch.changed([given[place] for place in instance.constants])
            before, instance.changed = instance.changed, frozenset(instance.constants[each] for each in numbers)
            if not (changed := instance.changed):
                return instance
            # What changes with every call is an input.
            constants = [place for place in instance.constants if place not in changed & before]
        constants = [place for place in constants if can_watch(given[place])]
        self._instances[key] = _Instance(constants, Watch([given[place] for place in constants]), changed)
        return self._instances[key]

    def _build_for(self, given: Sequence[Any], sizes: Mapping[str, int]) -> Build | None:
        instance = self._instance_for(given)
        build = instance.serving(sizes)
        if build or sizes in instance.refused:
            return build
        if len(instance.builds) + len(instance.refused) >= _MOST_BUILDS:
            self._refuse(f"it has met more than {_MOST_BUILDS} sizes that need a build of their own")
            return None
        try:
            build = self._built(given, instance.constants, sizes)
        except (TuningError, LogError):
            raise
        except Exception as error:
            self._refuse(str(error).rstrip(".") or type(error).__name__, error)
            instance.refused.append(sizes)
            return None
        instance.builds = [each for each in instance.builds if not build.covers(each)] + [build]
        self._layers[:] = build.model.layers
        self._report.builds += 1
        return build

    def _refuse(self, reason: str, cause: Exception | None = None) -> None:
        if not self._options.fallback:
            raise ModelError(f"tilescout cannot run a region: {reason}.") from cause
        if ("region", reason) not in self._report.left:
            self._report.left["region", reason] = 1
            warnings.warn(f"PyTorch runs a region that tilescout cannot: {reason}.", stacklevel=2)

    def _built(self, given: Sequence[Any], constants: Sequence[int], sizes: Mapping[str, int]) -> Build:
        ranges = {name: _range(name, size, *self._bounds[name]) for name, size in sizes.items()}
        if self._takes_ranges and ranges != sizes:
            # Dynamo may give a symbol each to sizes that must be equal, as those of cached keys and values.
            by_value = {sizes[name]: each for name, each in ranges.items()}
            tied = {name: by_value[size] for name, size in sizes.items()}
            for each in (ranges, tied)[: 1 + (tied != ranges)]:
                with suppress(ValueError, TypeError):
                    return self._checked(given, constants, each, sizes)
            # A layer needs one of the sizes ahead, as a convolution does its image's.
            self._takes_ranges = False
        return self._checked(given, constants, sizes, sizes)

    def _checked(
        self, given: Sequence[Any], constants: Sequence[int], ranges: Sizes, sizes: Mapping[str, int]
    ) -> Build:
        build = Build(self._module, given, constants, ranges, sizes, self._device, self._compile)
        if self._options.check and (results := self._run(build, given, sizes)) is not None:
            types = {each.dtype for each in tensors_of(self._module.graph.nodes)}
            tolerance = max(_TOLERANCES.get(each, 0) for each in (*types, torch.float32))
            for ours, theirs in zip(tree_leaves(results), tree_leaves(self._module(*given)), strict=True):
                if isinstance(ours, torch.Tensor) and (error := _difference(ours, theirs)) > tolerance:
                    raise BuildError(f"a result differs from PyTorch's by {error:.0%}")
        return build


def _forget(region: weakref.ref[Region], key: tuple[int, ...]) -> None:
    if alive := region():
        alive._instances.pop(key, None)


def _range(name: str, size: int, lowest: float, highest: float) -> Any:
    """Without a bound, up to twice the next power of two. A number that is no size keeps its value."""
    if lowest < 0:
        return size
    return symbol(name, int(lowest), int(highest if highest <= _WIDEST_RANGE else 2 << (size - 1).bit_length()))


def _difference(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    if not ours.is_floating_point():
        # Rounding may move an argmax or a comparison, so only most of many must agree.
        return max(0, int((ours != theirs).sum()) - 8) / max(1, ours.numel())
    finite = theirs.isfinite()
    ours, theirs = ours[finite].double(), theirs[finite].double()
    # What cancels to nearly nothing is all rounding.
    scale = theirs.norm() + 1e-3 * theirs.numel() ** 0.5
    return float(((ours - theirs).norm() / scale).nan_to_num(1)) if theirs.numel() else 0


@functools.cache
def _openmp_entry() -> int | None:
    """PyTorch's threads spin for milliseconds after an operator, so kernels run on them and not beside them."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return entry and ctypes.cast(entry, ctypes.c_void_p).value
