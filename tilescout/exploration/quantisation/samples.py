"""The user's samples: read from files, checked against the model, and split."""

import hashlib
import itertools
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilescout.errors import ModelError, OperandError
from tilescout.exploration.quantisation.runtime import Session
from tilescout.graph.check.reference import Arrays, is_float
from tilescout.graph.onnx.input_shapes import input_shapes
from tilescout.graph.onnx.reader import OnnxFile, dtype_of

# One sample in so many is set aside, so fewer than that will not do.
_SET_ASIDE = 4
_MOST_SAMPLES = 10_000


class Samples(NamedTuple):
    inputs: list[Arrays]
    # What the float model gives.
    outputs: list[Arrays]

    def first(self, count: int) -> "Samples":
        return Samples(self.inputs[:count], self.outputs[:count])


class _Stored(dict[str, np.ndarray]):
    """A sample that messages name by its file."""

    def __init__(self, arrays: Mapping[str, np.ndarray], path: Path) -> None:
        super().__init__(arrays)
        self.path = path


def read_samples(paths: Iterable[Path]) -> Iterable[Arrays]:
    """Each path is an .npz file with an array for each input, or a folder of such files."""
    for path in paths:
        if not (files := sorted(path.glob("*.npz")) if path.is_dir() else [path]):
            raise OperandError(f"{path} has no .npz files. Save each sample with numpy.savez, an array for each input.")
        for file in files:
            try:
                with file.open("rb") as stream, np.lib.npyio.NpzFile(stream) as arrays:
                    sample = _Stored(arrays, file)
            except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
                raise OperandError(f"Cannot read the sample {file}, which must be an .npz file: {error}") from None
            yield sample


def distinct_samples(file: OnnxFile, samples: Any) -> dict[str, Arrays]:
    """By their files, or else their positions. A repeat is left out: it could be both calibrated on and set aside."""
    form = f"a dict of arrays by input name, with {', '.join(each.name for each in file.inputs)}"
    if isinstance(samples, Mapping | str | bytes | np.ndarray) or not isinstance(samples, Iterable):
        raise OperandError(f"The samples must be a list, not a {type(samples).__name__}. Each is {form}.")
    given = list(itertools.islice(samples, _MOST_SAMPLES + 1))
    if len(given) > _MOST_SAMPLES:
        raise OperandError(f"There are more than {_MOST_SAMPLES:,} samples. A few hundred are plenty.")
    distinct: dict[bytes, tuple[str, Arrays]] = {}
    for number, sample in enumerate(given):
        if not isinstance(sample, Mapping):
            raise OperandError(f"Sample {number} is a {type(sample).__name__}, and must be {form}.")
        label = str(sample.path if isinstance(sample, _Stored) else number)
        arrays, digest = _checked(file, sample, f"Sample {label}"), hashlib.sha256()
        for each in arrays.values():
            digest.update(repr(each.shape).encode() + each.tobytes())
        distinct.setdefault(digest.digest(), (label, arrays))
    if len(distinct) < _SET_ASIDE:
        count = f"{len(given)} given" + f", of which {len(distinct)} distinct" * (len(distinct) < len(given))
        raise OperandError(
            f"Too few samples: {count}. Quantising needs at least {_SET_ASIDE} different ones, since some are set "
            "aside to judge the result, and 32 or more real inputs are better. A batch counts as one."
        )
    return dict(distinct.values())


def run_and_split(session: Session, samples: dict[str, Arrays], name: str) -> tuple[Samples, Samples]:
    """Those to calibrate on, and those set aside. They are shuffled, since a data set is often sorted."""
    outputs = {}
    for label, sample in samples.items():
        outputs[label] = session.run(sample, f"sample {label}")
        if not (floats := {key: x for key, x in outputs[label].items() if isinstance(x, np.ndarray) and is_float(x)}):
            raise ModelError(f"{name} has no float output whose error could be measured. Export it with its scores.")
        if bad := [key for key, x in floats.items() if not np.isfinite(x).all()]:
            raise ModelError(f"{name} gives NaN or infinity in {bad[0]} on sample {label}, before any quantisation.")
        outputs[label] = floats
    order, count = np.random.default_rng(0).permutation(list(samples)), len(samples) // _SET_ASIDE
    parts = [Samples([samples[n] for n in part], [outputs[n] for n in part]) for part in (order[count:], order[:count])]
    if not all(any(x.any() for each in part.outputs for x in each.values()) for part in parts):
        raise OperandError(f"{name} gives only zeros on these samples, so no error can be measured. Use real inputs.")
    return parts[0], parts[1]


def _checked(file: OnnxFile, sample: Mapping[str, Any], label: str) -> Arrays:
    types = {each.name: dtype_of(each.type.tensor_type.elem_type) for each in file.inputs}
    if sample.keys() != types.keys():
        has = ", ".join(map(str, sample))[:200] or "nothing"
        raise OperandError(f"{label} has {has}, and {file.name} takes {', '.join(types)}.")
    arrays = {}
    for name, dtype in types.items():
        try:
            # A copy, since a generator may fill one buffer again and again.
            arrays[name] = x = np.asarray(sample[name]).copy()
        except (ValueError, TypeError, RuntimeError) as error:
            raise OperandError(f"{label}: {name} is not an array: {error}") from None
        if x.dtype != dtype:
            raise OperandError(f"{label}: {name} is {x.dtype}, and {file.name} takes {dtype}. Convert it with astype.")
        if not x.size and all(not np.size(each) for each in sample.values()):
            raise OperandError(f"{label} is empty: {name} has the shape {x.shape}.")
        # A mask may hide with minus infinity.
        if is_float(x) and not (np.isfinite(x) | (np.isneginf(x) if "mask" in name.lower() else False)).all():
            raise OperandError(f"{label}: {name} has NaN or infinity, which no range can hold. Leave that sample out.")
    try:
        input_shapes(file, {name: x.shape for name, x in arrays.items()})
    except ModelError as error:
        raise OperandError(f"{label} does not fit {file.name}: {error}") from None
    return arrays
