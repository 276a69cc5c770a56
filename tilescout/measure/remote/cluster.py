"""Spread trials over a Ray cluster. Each node has its own workers, and has all of its CPUs while the job lasts."""

import collections
import contextlib
import logging
import os
import platform
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilescout import backends
from tilescout.backends import Target
from tilescout.errors import Error, TargetError, TuningError
from tilescout.measure.imports import skip_torch
from tilescout.measure.local import LocalMeasurer
from tilescout.measure.memory import require_memory
from tilescout.measure.trial import Measurer, OutOfTime, Trial, reach
from tilescout.version import VERSION, tvm_version

# How long a job waits for a node, when it has none.
_PATIENCE_SECONDS = 120.0
# How long the first node waits for the others to report, and how often the cluster is searched for new ones.
_POLL_SECONDS = 2.0
# A batch that has taken this many nodes down with it is not sent to another.
_MOST_LOSSES = 3


class _Agent:
    """The actor on a node."""

    def __init__(self, name: str) -> None:
        skip_torch()
        self._name = f"{platform.node()}/{name}"

    def introduce(self, target: str | Target, threads: int | None) -> tuple[Target, str, int, tuple[str, str]]:
        """This node's target, its physical machine's id, its batch size, and its versions of tilescout and TVM."""
        machine = backends.resolve(target, threads)
        if not machine.runnable:
            raise TargetError(f"it cannot run {machine}")
        # Containers on one machine have different names, and the same boot.
        boot = Path("/proc/sys/kernel/random/boot_id")
        with LocalMeasurer(machine) as measurer:
            return (
                machine,
                boot.read_text() if boot.exists() else platform.node(),
                measurer.room(),
                (VERSION, tvm_version()),
            )

    def run(self, trials: list[Trial]) -> tuple[list[tuple[Any, Any]], Any]:
        task = trials[0].task
        try:
            require_memory(task.work, task.target)
            with LocalMeasurer(task.target, machine=self._name) as measurer:
                measurer.submit(trials)
                for _ in trials:
                    measurer.next_finished()
        except Error as error:
            return [(None, error)] * len(trials), None
        return [(trial.findings, trial.error) for trial in trials], task.leader


@dataclass(eq=False)
class _Node:
    name: str
    actor: Any
    # The answer that is awaited from it: its introduction, and later each batch's results.
    pending: Any
    target: Target | None = None
    device: str = ""
    batch_size: int = 0
    batch: list[Trial] = field(default_factory=list)


def connect(address: str, target: str | Target, threads: int | None) -> tuple[Measurer, Target]:
    """A measurer over the cluster, and the target that most of its nodes are. Nodes that differ are left out."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError:
        raise TuningError("Tuning on a cluster needs Ray. Install it with: pip install ray") from None
    if not backends.backend_of(target).needs_gpu:
        # Mistakes show here at once. A model is the same everywhere, and may be in a file that only we have.
        resolved = backends.resolve(target, threads)
        target = resolved if resolved.modelled else target
    if isinstance(target, Target) and not target.modelled:
        threads, target = target.threads, target.name
    joined = not ray.is_initialized()
    if joined:
        if address != "auto":
            reach(str(address).removeprefix("ray://"), "ray", "Start a cluster with: ray start --head")
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, RuntimeError, ValueError) as error:
            raise TuningError(f"Cannot join the Ray cluster at {address}: {error}") from None
    measurer = ClusterMeasurer(ray, (target, threads), ray.shutdown if joined else lambda: None)
    try:
        return measurer, measurer.agree_on_target()
    except BaseException:
        measurer.__exit__()
        raise


class ClusterMeasurer(Measurer):
    def __init__(self, ray: Any, request: tuple[str | Target, int | None], leave: Callable[[], None]) -> None:
        self._ray, self._request, self._leave = ray, request, leave
        self._target: Target | None = None
        # The one that has waited longest for work comes first.
        self._nodes: list[_Node] = []
        self._seen: set[str] = set()
        self._refusals: list[str] = []
        self._searched = 0.0
        self._queued: collections.deque[list[Trial]] = collections.deque()
        self._losses: collections.Counter[Trial] = collections.Counter()
        self._finished: collections.deque[Trial] = collections.deque()

    def __exit__(self, *exception: object) -> None:
        for node in list(self._nodes):
            self._drop(node)
        self._leave()

    def agree_on_target(self) -> Target:
        self._wait_until(lambda: any(node.target for node in self._nodes))
        give_up = time.monotonic() + 5 * _POLL_SECONDS
        self._wait_until(lambda: all(node.target for node in self._nodes) or time.monotonic() > give_up)
        found = [node.target for node in self._nodes if node.target]
        self._target = max(found, key=lambda one: sum(one.identity == other.identity for other in found))
        for node in list(self._nodes):
            self._vet(node)
        return self._target

    def room(self) -> int:
        if self._queued or self._finished:
            return 0
        idle = self._idle()
        return idle.batch_size if idle else 0 if any(node.batch for node in self._nodes) else 1

    def submit(self, trials: list[Trial]) -> None:
        self._queued.append(trials)
        self._dispatch()

    def next_finished(self) -> Trial:
        self._wait_until(lambda: bool(self._finished))
        return self._finished.popleft()

    def _wait_until(self, done: Callable[[], bool]) -> None:
        last_had_node = time.monotonic()
        while not done():
            if time.monotonic() >= self.deadline:
                raise OutOfTime
            self._recruit()
            self._dispatch()
            if any(node.target for node in self._nodes):
                last_had_node = time.monotonic()
            elif time.monotonic() - last_had_node > _PATIENCE_SECONDS or not (self._nodes or self._target):
                reasons = "".join(f"\n  {reason}" for reason in self._refusals)
                raise TuningError(f"The Ray cluster has no node that is free and can run {self._request[0]}.{reasons}")
            awaited = {node.pending: node for node in self._nodes if node.pending}
            patience = max(0.0, min(_POLL_SECONDS, self.deadline - time.monotonic()))
            if not awaited:
                time.sleep(patience)
            for answer in self._ray.wait(list(awaited), timeout=patience)[0]:
                self._receive(awaited[answer])

    def _recruit(self) -> None:
        if time.monotonic() - self._searched < _POLL_SECONDS:
            return
        self._searched, gpus = time.monotonic(), int(backends.backend_of(self._request[0]).needs_gpu)
        for node in self._ray.nodes():
            identifier, cpus = node["NodeID"], node["Resources"].get("CPU", 0)
            if node["Alive"] and cpus and node["Resources"].get("GPU", 0) >= gpus and identifier not in self._seen:
                self._seen.add(identifier)
                there = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(identifier, soft=False)
                agent = self._ray.remote(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=there)(_Agent)
                actor = agent.remote(identifier[:8])
                self._nodes.append(_Node(identifier, actor, actor.introduce.remote(*self._request)))

    def _idle(self) -> _Node | None:
        """Nodes that share a machine take turns, since a timing needs its device to itself."""
        shared = self._target is not None and not self._target.modelled
        busy = {node.device for node in self._nodes if node.batch and shared}
        return next((node for node in self._nodes if not node.pending and node.device not in busy), None)

    def _dispatch(self) -> None:
        while self._queued and (node := self._idle()):
            node.batch = self._queued.popleft()
            node.pending = node.actor.run.remote(node.batch)
            self._nodes.sort(key=lambda each: each is node)

    def _receive(self, node: _Node) -> None:
        try:
            answer, node.pending = self._ray.get(node.pending), None
        except self._ray.exceptions.RayError as error:
            return self._lose(node, str(getattr(error, "cause", None) or error).strip().splitlines()[0])
        if not node.batch:
            node.target, node.device, node.batch_size, versions = answer
            if versions != (VERSION, tvm_version()):
                return self._lose(node, "it has tilescout {} and TVM {}".format(*versions))
            return self._vet(node)
        (results, leader), task = answer, node.batch[0].task
        task.leader = min(filter(None, (task.leader, leader)), key=lambda each: each.seconds, default=None)
        for trial, result in zip(node.batch, results, strict=True):
            trial.findings, trial.error = result
        self._finished += node.batch
        node.batch = []

    def _vet(self, node: _Node) -> None:
        if node.target and self._target and node.target.identity != self._target.identity:
            self._lose(node, f"it is {node.target.identity}, and the others are {self._target.identity}")

    def _lose(self, node: _Node, reason: str) -> None:
        self._drop(node)
        self._refusals.append(f"node {node.name[:8]}: {reason}")
        again = " Its trials will be made again." if node.batch else ""
        warnings.warn(f"Going on without Ray {self._refusals[-1].rstrip('.')}.{again}", stacklevel=2)
        if node.batch:
            # Only the actor may have died, and then the node can have another.
            self._seen.discard(node.name)
            self._losses[node.batch[0]] += 1
            if self._losses[node.batch[0]] < _MOST_LOSSES:
                return self._queued.appendleft(node.batch)
            for trial in node.batch:
                trial.error = TuningError(f"{_MOST_LOSSES} nodes were lost while they tried it. The last: {reason}")
            self._finished += node.batch

    def _drop(self, node: _Node) -> None:
        self._nodes.remove(node)
        with contextlib.suppress(self._ray.exceptions.RayError):
            self._ray.kill(node.actor)
