"""`tilescout.quantize`: a float model as a QDQ one, which is as fast as a given accuracy allows."""

import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from tilescout import backends
from tilescout.backends import Target
from tilescout.drafts import replacing
from tilescout.errors import Error, ModelError
from tilescout.exploration.quantisation import accuracy
from tilescout.exploration.quantisation.network import Layer, Network, folded, read_network, self_contained
from tilescout.exploration.quantisation.placement import byte_edges
from tilescout.exploration.quantisation.result import LayerChoice, Quantisation, Trial
from tilescout.exploration.quantisation.runtime import Session, decibels
from tilescout.exploration.quantisation.samples import distinct_samples, run_and_split
from tilescout.exploration.quantisation.search import Search
from tilescout.exploration.quantisation.speed import Times, integer_types, times_of, without_fallback
from tilescout.exploration.quantisation.writer import Writer
from tilescout.graph.onnx.importer import require_supported
from tilescout.graph.onnx.reader import OnnxFile, Source
from tilescout.logs.store import Folder
from tilescout.report.units import duration

_MOST_DECIBELS = 300
# A layer is slower in int8, beyond a clock's doubt, if it loses this share of its own time and of the model's.
_LOSS_OF_LAYER, _LOSS_OF_MODEL, _LEAST_TIMED_LOSS = 0.25, 0.01, 50e-6


def quantize(
    model: Source,
    samples: Iterable[Mapping[str, Any]],
    output: str | os.PathLike[str],
    *,
    min_sqnr: float = 20,
    target: str | Target = "cpu",
    threads: int | None = None,
    logs: Folder = None,
    progress: Callable[[str], None] | None = None,
) -> Quantisation:
    """Write a float ONNX model as a standard QDQ model, keeping in float the layers that accuracy needs.

    Parameters
    ----------
    model : path or ModelProto
        The float32 model.
    samples : iterable of dict
        Real inputs, each a dict of arrays by input name. A quarter are set aside to judge the result.
    output : path
        The .onnx file to write. A failure leaves an existing one as it was.
    min_sqnr : float
        The least ratio of signal to noise, in decibels, of each float output on the samples set aside.
    target : str or Target
        The machine on which each layer's gain is timed or, for an NPU, modelled.
    threads : int, optional
        CPU threads. By default all that this process may use.
    logs : path, optional
        The folder of tuning logs from which kernels are taken.
    progress : callable, optional
        Is given a line of text as each stage starts.
    """
    if not isinstance(min_sqnr, numbers.Real) or not abs(min_sqnr) <= _MOST_DECIBELS:
        raise Error(f"min_sqnr must be a number of decibels up to {_MOST_DECIBELS}, such as 20, not {min_sqnr!r}.")
    machine, file, say = backends.resolve(target, threads), OnnxFile.read(model), progress or (lambda line: None)
    path, types, workers = _writable(output, file), integer_types(machine), backends.resolve("cpu", threads).threads
    proto, given = self_contained(file), distinct_samples(file, samples)
    with without_fallback():
        require_supported(file)

    say(f"Checking and timing {file.name}")
    calibration, set_aside = run_and_split(Session(proto, workers), given, file.name)
    typical = sorted(given.values(), key=lambda each: sum(x.size for x in each.values()))[len(given) // 2]
    network = read_network(proto)
    network.shapes = {name: x.shape for name, x in next(accuracy.every_tensor(network, [typical], workers)).items()}
    network = folded(network)
    with without_fallback():
        layers, slow = frozenset(network.layers), times_of(Writer(network), typical, machine, logs)

    say(f"Calibrating on {len(calibration.inputs)} samples")
    calibrator, encoding = accuracy.calibrate(network, calibration, types, workers)

    def writer(floats: frozenset[Layer]) -> Writer:
        return Writer(network, encoding, byte_edges(network, layers - floats))

    say(f"Measuring the sensitivity and the gain of {len(layers)} layers")
    noises = accuracy.sensitivities(network, encoding, calibration, workers)
    fast = times_of(writer(frozenset()), typical, machine, logs)
    gains, slower = {each: slow.layers[each] - fast.layers[each] for each in noises}, _slower(network, slow, fast)
    if slower == layers:
        slower = frozenset()

    say(f"Choosing layers on the {len(set_aside.inputs)} samples set aside")
    search = Search(noises, gains, lambda floats: accuracy.noise_in(writer(floats), set_aside, workers))
    if (floats := search.float_layers(most_noise := 10 ** (-min_sqnr / 10), slower)) is None:
        raise ModelError(
            f"{file.name} cannot reach min_sqnr={min_sqnr:g}: with every layer in float, rounding leaves "
            f"{decibels(search.noise(layers)):.1f} dB, and with all in int8 {decibels(search.noise(frozenset())):.1f}."
        )
    final = slow if floats == layers else times_of(writer(floats), typical, machine, logs) if floats else fast
    # A layer in float makes its neighbours convert, which may cost more than it saved.
    if floats and fast.total < final.total and search.noise(frozenset()) <= most_noise:
        floats, slower, final = frozenset(), frozenset(), fast
    with replacing(path) as draft:
        draft.write_bytes(writer(floats).model().SerializeToString())
    if floats == layers:
        warnings.warn(f"No layer could be int8 at min_sqnr={min_sqnr:g}, so {path} is a float model.", stacklevel=2)
    elif final.total >= slow.total:
        warnings.warn(_no_faster(path, machine, slow, final, fast), stacklevel=2)

    reasons = dict.fromkeys(floats, "accuracy") | dict.fromkeys(slower, "speed")
    choices = [
        LayerChoice(
            name=each.name,
            op=each.op,
            dtype="float32" if each in floats else "int8",
            sqnr=decibels(noises[each]),
            float_seconds=slow.layers[each],
            int8_seconds=fast.layers[each],
            reason=reasons.get(each),
        )
        for each in sorted(noises, key=lambda each: -noises[each])
    ]
    trials = [
        Trial(len(kept), decibels(noise), fast.total + sum(gains[each] for each in kept), kept == floats)
        for kept, noise in search.tried.items()
    ]
    return Quantisation(
        model=file.name,
        path=str(path),
        target=str(machine),
        activations=types.activations,
        largest_weight=types.largest_weight,
        calibrator=calibrator,
        calibration_samples=len(calibration.inputs),
        set_aside_samples=len(set_aside.inputs),
        min_sqnr=float(min_sqnr),
        sqnr=decibels(search.noise(floats)),
        seconds=final.total,
        float_seconds=slow.total,
        modelled=slow.modelled,
        layers=choices,
        trials=trials,
        forecast=[(fast.total + lost, decibels(noise)) for lost, noise in search.forecast()],
    )


def _writable(output: Any, file: OnnxFile) -> Path:
    """So that a mistake in the path does not wait until the work is done."""
    if not isinstance(output, str | os.PathLike):
        raise Error(f"The output is the path of an .onnx file to write, not a {type(output).__name__}.")
    if (path := Path(output)).is_dir():
        raise Error(f"Cannot write {path}: it is a folder. Name a file, such as int8.onnx.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise Error(f"Cannot write {path}: the folder {path.parent} is missing or read-only.")
    if file.path and path.exists() and path.samefile(file.path):
        raise Error(f"Writing {path} would replace the float model. Name another file.")
    return path


def _no_faster(path: Path, machine: Target, slow: Times, final: Times, fast: Times) -> str:
    advice = f", or lower min_sqnr: all in int8 it takes {duration(fast.total)}" if fast.total < slow.total else ""
    return (
        f"{path} is no faster than the float model on {machine}: {duration(final.total)} against "
        f"{duration(slow.total)}. For speed, keep the float model{advice}."
    )


def _slower(network: Network, slow: Times, fast: Times) -> frozenset[Layer]:
    least = max(_LOSS_OF_MODEL * slow.total, 0 if slow.modelled else _LEAST_TIMED_LOSS)
    return frozenset(
        each
        for each in network.layers
        if fast.layers[each] - slow.layers[each] > max(_LOSS_OF_LAYER * slow.layers[each], least)
    )
