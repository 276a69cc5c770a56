"""A process that runs functions for its parent, so that a kernel which crashes or hangs costs only that process."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from tilescout.errors import Error

# Not multiprocessing, which would run the user's script again and so need a `__main__` guard.
_START = "import sys; sys.path[:] = sys.argv[2:]; from tilescout.measure.worker import serve; serve(int(sys.argv[1]))"
_ENVIRONMENT = {
    # Between trials, the pool's threads would spin on the cores that the builders need.
    "TVM_THREAD_POOL_SPIN_COUNT": "20000",
    "OPENBLAS_THREAD_TIMEOUT": "16",
}


class WorkerFailure(Exception):
    """A job raised, or its worker died or ran out of time."""

    def __init__(self, kind: str, cause: str) -> None:
        super().__init__(cause)
        # "raised", "crash" or "timeout".
        self.kind = kind


class Worker:
    """Runs one job at a time. It starts on first use, and again after a failure."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._owner = 0
        self._sent = 0.0
        self.busy = False
        # Whatever the caller wants to remember about this process, such as what it has already loaded.
        self.state: object = None

    def submit(self, job: Callable[..., Any], *arguments: Any) -> None:
        message = cloudpickle.dumps((job, arguments))
        if self.busy or not self.alive:
            self.stop()
            self._start()
        self.busy, self._sent = True, time.monotonic()
        try:
            self._connection.send_bytes(pickle.dumps((sys.path, message)))
        except OSError:
            self.stop()

    def result(self, limit: float, deadline: float = float("inf")) -> Any:
        """Wait for the job, up to `limit` seconds from its start. Raises TimeoutError at the monotonic `deadline`."""
        if self._process is None:
            raise WorkerFailure("crash", "the worker was gone before the job reached it")
        expiry = self._sent + limit
        try:
            if not self._connection.poll(min(max(0.0, min(expiry, deadline) - time.monotonic()), 1e6)):
                self.stop()
                if deadline < expiry:
                    raise TimeoutError
                raise WorkerFailure("timeout", f"it did not finish in {limit:.3g} s")
            succeeded, value = pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise WorkerFailure("crash", self._last_words()) from None
        self.busy = False
        if not succeeded:
            raise WorkerFailure("raised", value)
        return value

    @property
    def alive(self) -> bool:
        # After a fork, the process is the parent's and not ours to use or stop.
        return self._process is not None and self._owner == os.getpid() and self._process.poll() is None

    def stop(self) -> None:
        if self._process is not None and self._owner == os.getpid():
            if self.alive:
                # The whole group, since a compiler may be running under it.
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
            self._connection.close()
            self._output.close()
        self._process, self.busy, self.state = None, False, None

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the process)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *(str(Path(each).resolve()) for each in sys.path)],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env=_ENVIRONMENT | dict(os.environ),
                # Ctrl-C is for the parent, which then stops its workers.
                start_new_session=True,
            )
        self._owner = os.getpid()
        self._connection = Connection(ours.detach())

    def _last_words(self) -> str:
        assert self._process is not None
        status = self._process.wait()
        cause = (
            f"the worker was killed by {signal.Signals(-status).name}"
            if status < 0
            else f"the worker exited ({status})"
        )
        if status >= 0:
            self._output.seek(0)
            cause = ": ".join([cause, *self._output.read().decode(errors="replace").strip().splitlines()[-1:]])
        self.stop()
        return cause


def serve(descriptor: int) -> None:
    """The worker's side."""
    # tvm_ffi imports PyTorch if it is there, which costs each worker seconds and hundreds of megabytes.
    sys.modules["torch"] = None  # type: ignore[assignment]
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    while True:
        # The path comes with each job, so that families from the user's own modules are found.
        path, message = pickle.loads(connection.recv_bytes())
        sys.path += [each for each in path if each not in sys.path]
        try:
            job, arguments = pickle.loads(message)
            reply = pickle.dumps((True, job(*arguments)))
        except Exception as error:
            reply = pickle.dumps((False, describe(error)))
        connection.send_bytes(reply)


def describe(error: Exception) -> str:
    """An exception in a line or two. TVM's messages can hold a whole program, and end with the cause."""
    text = " ".join(str(error).split())
    text = text if len(text) <= 500 else f"{text[:200]} ... {text[-295:]}"
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}"


def _end_with_parent() -> None:
    """Standard input closes when the parent ends, even by kill -9."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
