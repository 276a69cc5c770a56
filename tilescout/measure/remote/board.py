"""Compile here, and check and time on a board that runs TVM's RPC server."""

import functools
import itertools
import math
import re
import statistics
import subprocess
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from tilescout import backends
from tilescout.backends import Target
from tilescout.backends.cpu import board
from tilescout.backends.cpu.target import INSTRUCTION_SETS, Cpu
from tilescout.deploy import host
from tilescout.deploy.artifact import Artifact
from tilescout.errors import BuildError, TargetError
from tilescout.ir.dtypes import numpy_type
from tilescout.ir.operand import Operand
from tilescout.measure import guards, timing
from tilescout.measure.local import LocalMeasurer
from tilescout.measure.runner import Leader, Measurement, Runner, as_tuple, one_or_tuple
from tilescout.measure.trial import Measurer, reach
from tilescout.measure.worker import describe
from tilescout.ops import Workload

Address = tuple[str, int]
# A module on the board, and the operands that it lays out.
_Program = tuple[Any, tuple[Operand, ...]]
_ANSWER_SECONDS = 30.0
_HOW_TO_START = "On the board, run: python -m tvm.exec.rpc_server --host ADDRESS --port PORT"


def connect(address: str, target: str | Target, threads: int | None) -> tuple[Measurer, Target]:
    """A measurer for the board, and the board as a target. Plain `cpu` means the best that it has."""
    asked = backends.resolve(target, threads)
    if not isinstance(asked, Cpu):
        raise TargetError(f"A board is measured through its CPU, and the target is {asked}. Use a cpu target.")
    server = reach(address, "rpc", _HOW_TO_START)
    choices = [each for each in INSTRUCTION_SETS.values() if asked.name == "cpu" or each is asked.instructions]
    architectures = sorted({each.architecture for each in choices}, key=lambda name: name != host.architecture())
    session = _BoardSession.open(server, architectures)
    fits = [
        each for each in choices if each.architecture == session.architecture and session.features >= {*each.features}
    ]
    if not fits:
        raise TargetError(f"The board at {address} lacks the instructions of {asked}. With --target cpu it is asked.")
    count = asked.threads if threads or isinstance(target, Target) else session.threads
    if count > session.threads:
        raise TargetError(f"The board at {address} gives {session.threads} threads, not {count}. Ask for fewer.")
    machine = board.resolve(f"{fits[0].name}@{asked.name.partition('@')[2] or server[0]}", count)
    return LocalMeasurer(machine, make_runner=functools.partial(BoardRunner, server), machine=address), machine


class _BoardSession:
    """One client's process on the board, with the guard loaded."""

    def __init__(self, address: Address, architectures: list[str]) -> None:
        from tvm import rpc

        self.remote = rpc.connect(*address)
        self._names = (f"tilescout{number}.so" for number in itertools.count())
        for self.architecture in architectures:
            try:
                self._guard = self.load(_guard(self.architecture))
                break
            except RuntimeError as error:
                if self.architecture == architectures[-1]:
                    raise TargetError(f"The board cannot load {self.architecture} code: {describe(error)}") from None
        flags = re.search(r"^(?:flags|Features)\s*:(.*)", str(self._guard["cpuinfo"]()), re.MULTILINE)
        self.features = set(flags[1].split() if flags else ())
        self.threads = int(self.remote.get_function("runtime.NumThreads")())

    @classmethod
    def open(cls, address: Address, architectures: list[str]) -> "_BoardSession":
        """TVM's client waits for ever on a server that is busy, so it waits in a thread that can be left behind."""
        opened: Future[_BoardSession] = Future()

        def attempt() -> None:
            try:
                opened.set_result(cls(address, architectures))
            except Exception as error:
                opened.set_exception(error)

        threading.Thread(target=attempt, daemon=True).start()
        where = f"{address[0]}:{address[1]}"
        try:
            return opened.result(_ANSWER_SECONDS)
        except TimeoutError:
            raise TargetError(f"{where} does not answer. TVM's RPC server takes one client at a time.") from None
        except (RuntimeError, OSError) as error:
            raise TargetError(f"{where} is not a working RPC server ({describe(error)}). {_HOW_TO_START}") from None

    def call(self, module: Any, name: str, *tensors: Any) -> None:
        """Unlike a plain call, it takes views into the middle of other tensors."""
        self._guard["call_on_views"](module, name, *tensors)

    def load(self, library: bytes) -> Any:
        self.remote.upload(bytearray(library), name := next(self._names))
        try:
            return self.remote.load_module(name)
        finally:
            self.remote.remove(name)


@functools.cache
def _guard(architecture: str) -> bytes:
    from tilescout.backends.cpu.toolchain import c_compiler

    with tempfile.TemporaryDirectory(prefix="tilescout-") as folder:
        source, library = Path(__file__).with_name("board_guard.c"), Path(folder, "guard.so")
        flags = ["-shared", "-fPIC", "-pthread", "-Wl,-z,nodelete", "-o", str(library), str(source)]
        done = subprocess.run([*c_compiler(architecture), *flags], capture_output=True, text=True, check=False)
        if done.returncode:
            raise BuildError(f"The C compiler cannot build for a Linux board: {done.stderr.strip()[-300:]}")
        return library.read_bytes()


class _RemoteCall:
    def __init__(self, module: Any, device: Any, inputs: list[Any], outputs: list[Any]) -> None:
        self._module, self._device, self._arguments, self._outputs = module, device, [*inputs, *outputs], outputs

    def __call__(self) -> Any:
        self._module["main"](*self._arguments)
        return one_or_tuple([each.numpy() for each in self._outputs])

    def seconds(self, turn_seconds: float) -> float:
        """By the board's own clock, after a call that warms it up, so that the network is no part of the time."""
        milliseconds = math.ceil(1000 * turn_seconds)
        evaluate = self._module.time_evaluator("main", self._device, number=1, min_repeat_ms=milliseconds)
        return statistics.median(evaluate(*self._arguments).results)


class BoardRunner(Runner):
    clock = staticmethod(_RemoteCall.seconds)  # type: ignore[assignment]

    def __init__(self, address: Address, work: Workload, target: Cpu) -> None:
        super().__init__(work, target)
        self._open = functools.partial(_BoardSession.open, address, [target.instructions.architecture])
        self._session = self._open()
        self._session.remote.get_function("runtime.config_threadpool")(1, target.threads)
        self._device = self._session.remote.cpu()
        self._on_device = {name: self._upload(array) for name, array in self.inputs.items()}

    def measure(self, artifact: Artifact, error_growth: float = 1.0, leader: Leader | None = None) -> Measurement:
        try:
            return super().measure(artifact, error_growth, leader)
        except RuntimeError as error:
            # A board that is gone is no fault of the kernel, and raises here. The old session has to end first.
            self._loaded, self._on_device, self._session, self._device = {}, {}, None, None  # type: ignore[assignment]
            self._intact, cause = {}, describe(error)
        self._open()
        raise BuildError(f"its session on the board ended: {cause}")

    def _call(self, artifact: Artifact) -> timing.Call:
        if artifact.library not in self._loaded:
            outputs = [self._upload(guards.unwritten(each)) for each in artifact.outputs]
            module, _ = program = self._load(artifact)
            inputs = self._laid_out(program, self._on_device)
            self._loaded[artifact.library] = _RemoteCall(module, self._device, inputs, outputs)
        return self._loaded[artifact.library]

    def _load(self, artifact: Artifact) -> _Program:
        return self._session.load(artifact.library), artifact.prepared

    def _bind(self, program: _Program, operands: dict[str, Any], out: Any) -> timing.Call:
        return functools.partial(
            self._session.call, program[0], "main", *self._laid_out(program, operands), *as_tuple(out)
        )

    def _laid_out(self, program: _Program, operands: dict[str, Any]) -> list[Any]:
        (module, prepared), arguments = program, dict(operands)
        for form in prepared:
            arguments[form.name] = self._upload(np.zeros(form.shape, numpy_type(form.dtype)))
            self._session.call(module, f"prepare_{form.name}", operands[form.name], arguments[form.name])
        return list(arguments.values())

    def _inside(self, operand: Operand, uploaded: Any) -> Any:
        return uploaded._create_view(operand.shape, operand.dtype, guards.guard_bytes(operand))

    def _download(self, uploaded: Any) -> np.ndarray:
        return uploaded.numpy()

    def _upload(self, array: np.ndarray) -> Any:
        import tvm

        return tvm.runtime.tensor(array, self._device)
