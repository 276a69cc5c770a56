"""tilescout's XGBoost model as a MetaSchedule cost model, and knobs as features for TVM's."""

import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule

from tilescout.errors import TuningError
from tilescout.family import Candidate
from tilescout.logs.record import Record
from tilescout.search import model
from tilescout.search.features import Features
from tilescout.search.metaschedule import traces
from tilescout.search.metaschedule.calls import guarded
from tilescout.search.metaschedule.task import Task

_instances: "weakref.WeakSet[Any]" = weakref.WeakSet()


@derived_object
class CostModel(meta_schedule.cost_model.PyCostModel):
    """XGBoost on a candidate's decisions. It predicts speed as a share of the best, and starts from other shapes."""

    def __init__(self) -> None:
        self._models: dict[Task, model.CostModel] = {}
        self._records: dict[Task, dict[Candidate, Record]] = {}
        _instances.add(self)

    def model_for(self, task: Task) -> model.CostModel:
        if task not in self._models:
            self._models[task] = model.CostModel(task.space, task.near, task.seed)
        return self._models[task]

    @guarded
    def update(self, context: Any, candidates: Any, results: Any) -> None:
        task = Task.of(context)
        records = self._records.setdefault(task, {})
        for candidate, result in zip(_points(candidates), results, strict=True):
            records[candidate] = task.record(candidate, result.run_secs)
        self.model_for(task).fit(list(records.values()))

    @guarded
    def predict(self, context: Any, candidates: Any) -> np.ndarray:
        task, points = Task.of(context), _points(candidates)
        inside = np.array([task.space.contains(each) for each in points], bool)
        scores = np.zeros(len(points))
        scores[inside] = self.model_for(task).predict(
            [each for each, known in zip(points, inside, strict=True) if known]
        )
        return scores

    def load(self, path: str) -> None:
        raise TuningError("This cost model has no file: it is fitted from the log whenever it is needed.")

    save = load


def _points(candidates: Any) -> list[Candidate]:
    return [traces.candidate_of(each.sch) for each in candidates]


class _ThroughTraces:
    """Any other cost model, for a strategy that thinks in knobs."""

    def __init__(self, cost_model: Any, task: Task) -> None:
        self._cost_model, self._task = cost_model, task

    def predict(self, candidates: Sequence[Candidate]) -> np.ndarray:
        if self._cost_model is None or not candidates:
            return np.zeros(len(candidates))
        return self._cost_model.predict(self._task.context, list(map(self._task.measure_candidate, candidates)))


def predictor(cost_model: Any, task: Task) -> model.Predictor:
    """A strategy ranks hundreds of points for each batch, so our own model is spared the trip through traces."""
    for each in _instances if cost_model is not None else ():
        if (outer := each._outer()) is not None and outer.same_as(cost_model):
            return each.model_for(task)
    return _ThroughTraces(cost_model, task)


def show_knobs(cost_model: Any) -> None:
    """TVM's default features describe a module's loops, which are the definition's in every candidate of a family."""
    if isinstance(getattr(cost_model, "extractor", None), meta_schedule.feature_extractor.PerStoreFeature):
        cost_model.extractor = _KnobFeatures(cost_model.extractor)


@derived_object
class _KnobFeatures(meta_schedule.feature_extractor.PyFeatureExtractor):
    """Our model's features, hashed into as many columns as the extractor that it stands in for has."""

    def __init__(self, others: Any) -> None:
        self._others = others

    @guarded
    def extract_from(self, context: Any, candidates: Any) -> list[Any]:
        if not all(traces.has_knobs(each.sch.mod) for each in candidates):
            return self._others.extract_from(context, candidates)
        features = Features(Task.of(context).space)
        table = np.zeros((len(candidates), 1, self._others.feature_vector_length))
        for row, point in zip(table, _points(candidates), strict=True):
            for name, value in features.row(point).items() if features.space.contains(point) else ():
                row[0, zlib.crc32(name.encode()) % row.size] += value
        return list(map(tvm.runtime.tensor, np.nan_to_num(table).clip(-1e30, 1e30).astype(np.float32)))
