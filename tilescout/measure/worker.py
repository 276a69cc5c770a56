"""A process that runs functions for its parent, so that a kernel which crashes or hangs costs only that process."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle

from tilescout import faults
from tilescout.errors import Error, TargetError
from tilescout.measure.imports import skip_torch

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
        # "raised", "crash", "timeout", or "machine" for a cause that is no fault of the job, such as a full disk.
        self.kind = kind


class Worker:
    """Runs one job at a time. It starts on first use, and again after a failure."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._owner = 0
        # Where the present job's part of the process's output starts.
        self._job_output = 0
        self._limit = self._expiry = 0.0
        self.busy = False
        # Whatever the caller wants to remember about this process, such as what it has already loaded.
        self.state: object = None

    def submit(self, limit: float, job: Callable[..., Any], *arguments: Any) -> None:
        """Start a job that may take `limit` seconds."""
        try:
            message = cloudpickle.dumps((job, arguments))
        except Exception as error:
            raise WorkerFailure("raised", f"it cannot be sent to a worker process: {describe(error)}") from None
        if self.busy or not self.alive:
            self.stop()
            self._start()
        self._job_output = os.fstat(self._output.fileno()).st_size
        self.busy, self._limit, self._expiry = True, limit, time.monotonic() + limit
        # If the worker has just died, `result` says so.
        with contextlib.suppress(ConnectionError):
            self._connection.send_bytes(pickle.dumps((_search_path(), message)))

    def result(self) -> Any:
        """What the job returned, once `finished` has named this worker."""
        try:
            if not self._connection.poll():
                self.stop()
                raise WorkerFailure("timeout", f"it did not finish in {self._limit:.3g} s")
            failure, value = pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise self._death() from None
        self.busy = False
        if failure:
            raise WorkerFailure(failure, value)
        return value

    @staticmethod
    def finished(workers: Sequence["Worker"], deadline: float) -> list["Worker"]:
        """Wait for some of the busy workers to answer, die or run out of time, but not past the monotonic deadline."""
        busy = [worker for worker in workers if worker.busy]
        patience = min([deadline, *(worker._expiry for worker in busy)]) - time.monotonic()
        ready = wait([worker._connection for worker in busy], min(max(patience, 0.0), 1e6))
        return [worker for worker in busy if worker._connection in ready or worker._expiry <= time.monotonic()]

    @property
    def alive(self) -> bool:
        # After a fork, the process is the parent's and not ours to use or stop.
        return self._process is not None and self._owner == os.getpid() and self._process.poll() is None

    def stop(self) -> None:
        if self._process is not None and self._owner == os.getpid():
            # The whole group, since a compiler may be running under it.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
            self._connection.close()
            self._output.close()
        self._process, self.busy, self.state = None, False, None

    def _start(self) -> None:
        try:
            with contextlib.ExitStack() as stack:
                ours, theirs = map(stack.enter_context, socket.socketpair())
                output = stack.enter_context(tempfile.TemporaryFile())
                with theirs:
                    self._process = subprocess.Popen(
                        [sys.executable, "-c", _START, str(theirs.fileno()), *_search_path()],
                        stdin=subprocess.PIPE,
                        stdout=output,
                        stderr=output,
                        pass_fds=[theirs.fileno()],
                        env=_ENVIRONMENT | dict(os.environ),
                        # Ctrl-C is for the parent, which then stops its workers.
                        start_new_session=True,
                    )
                stack.pop_all()
        except OSError as error:
            raise TargetError(f"Cannot start a worker process: {faults.machine_fault(error) or error}") from None
        self._owner, self._output, self._connection = os.getpid(), output, Connection(ours.detach())

    def _death(self) -> WorkerFailure:
        assert self._process is not None
        status = self._process.wait()
        self._output.seek(self._job_output)
        words = self._output.read().decode(errors="replace").strip()
        self.stop()
        if status < 0:
            cause = f"the worker was killed by {signal.Signals(-status).name}"
        else:
            cause = ": ".join([f"the worker exited ({status})", *words.splitlines()[-1:]])
        fault = faults.diagnose(f"{cause}\n{words}") or faults.probe_temporary_folder()
        return WorkerFailure("machine", fault) if fault else WorkerFailure("crash", cause)


def serve(descriptor: int) -> None:
    """The worker's side."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    skip_torch()
    connection = Connection(descriptor)
    while True:
        # The path comes with each job, so that families from the user's own modules are found.
        path, message = pickle.loads(connection.recv_bytes())
        sys.path += [each for each in path if each not in sys.path]
        try:
            job, arguments = pickle.loads(message)
            reply = pickle.dumps((None, job(*arguments)))
        except Exception as error:
            fault = faults.machine_fault(error)
            reply = pickle.dumps(("machine", fault) if fault else ("raised", describe(error)))
        connection.send_bytes(reply)


def describe(error: Exception) -> str:
    """An exception in a line or two. TVM's messages can hold a whole program, and end with the cause."""
    text = " ".join(str(error).split())
    text = text if len(text) <= 500 else f"{text[:200]} ... {text[-295:]}"
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}"


def _search_path() -> list[str]:
    return [os.path.abspath(each) for each in sys.path]  # noqa: PTH100  (resolving links is slow, and this is per job)


def _end_with_parent() -> None:
    """Standard input closes when the parent ends, even by kill -9."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
