"""CUDA kernels as an object file of TVM's packed functions, for another program to link."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tilescout.backends.cpu.toolchain import compile_object
from tilescout.deploy import host
from tilescout.deploy.artifact import Artifact
from tilescout.deploy.cuda.launch import PROMOTIONS, SWIZZLES
from tilescout.deploy.cuda.launch_plan import IMAGE_SEPARATOR, Launch, TensorMap, unpack
from tilescout.errors import TargetError
from tilescout.ir.dtypes import TYPES


def objects(artifacts: Mapping[str, Artifact], driver: str = "libcuda.so.1") -> list[bytes]:
    """See `Backend.objects`."""
    return [compile_object(launcher_source(artifacts, driver), host.architecture())]


def launcher_source(artifacts: Mapping[str, Artifact], driver: str = "libcuda.so.1") -> str:
    """C, in which the code is embedded as it was checked, and launcher.c runs its plan."""
    lines = [f"#define DRIVER {json.dumps(driver)}", Path(__file__).with_name("launcher.c").read_text()]
    return "\n".join([*lines, *(line for name, artifact in artifacts.items() for line in _library(name, artifact))])


def _library(name: str, artifact: Artifact) -> Iterator[str]:
    plan, code = unpack(artifact.library)
    if not code:
        raise TargetError('Linking kernels for a GPU needs NVRTC or nvcc. Run pip install "tilescout[cuda]".')
    images = {f"{name}_image{number}": each for number, each in enumerate(code.split(IMAGE_SEPARATOR))}
    for symbol, image in images.items():
        # A string ends in a zero, up to which the driver reads PTX.
        text = "".join(f"\\{byte:o}" for byte in image)
        yield f'static const _Alignas(64) char {symbol}[] = "{text}";'
    sizes = [max(size, 1) for size in plan.workspaces.values()]
    yield f"static const void *const {name}_images[] = {_braces([*images, 0])};"
    yield f"static const uint64_t {name}_sizes[] = {_braces(sizes)};"
    yield f"static Library {name}_library = {_braces([f'{name}_images', len(sizes), f'{name}_sizes'])};"
    inputs = [each.name + "_prepared" * (each.name in plan.prepared) for each in artifact.inputs]
    stages = {name: ("main", [*inputs, *(each.name for each in artifact.outputs)])}
    for position, each in enumerate(artifact.inputs):
        if each.name in plan.prepared:
            stages[f"{name}_prepare{position}"] = f"prepare_{each.name}", [each.name, inputs[position]]
    for symbol, (stage, tensors) in stages.items():
        launches = [_launch(each, [*tensors, *plan.workspaces]) for each in plan.stages[stage]]
        yield f"static Launch {symbol}_launches[] = {_braces(launches)};"
        fields = [f"&{name}_library", len(tensors), len(launches), f"{symbol}_launches"]
        yield f"static const Stage {symbol}_stage = {_braces(fields)};\nEXPORT({symbol}, {symbol}_stage)"


def _launch(launch: Launch, memories: list[str]) -> list[Any]:
    arguments = [_argument(each, memories) for each in launch.arguments]
    sizes = [(*each, 1, 1)[:3] for each in (launch.grid, launch.block, launch.cluster)]
    counts = launch.shared_bytes, int(launch.overlaps), len(arguments)
    return [json.dumps(launch.kernel), *sizes, *counts, f"(const Argument[]){_braces(arguments)}"]


def _argument(view: str | TensorMap, memories: list[str]) -> list[Any]:
    if isinstance(view, str):
        return [memories.index(view)]
    rank, layout = len(view.shape), (SWIZZLES[view.swizzle], PROMOTIONS[view.l2_promotion])
    kind = memories.index(view.memory), rank, TYPES[view.dtype].tensor_map, *layout, int(bool(view.lower_corner))
    extents = view.offset, view.shape, view.strides, view.box, view.steps or [1] * rank
    return [*kind, *extents, view.lower_corner, view.upper_corner]


def _braces(values: Sequence[Any]) -> str:
    """A C initialiser, which may not be empty."""
    items = (_braces(each) if isinstance(each, list | tuple) else str(each) for each in values)
    return "{" + (", ".join(items) or "0") + "}"
