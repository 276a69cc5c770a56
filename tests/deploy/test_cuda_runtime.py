"""Streams, lifetimes, limits and the GPU's lock, on a stand-in for the driver."""

import dataclasses
import errno
import fcntl
import gc
import os
import sys
import tempfile
import threading
import types

import numpy as np
import pytest
from fake_driver import SIZE, Driver, Tensor, adding_kernel

import tilescout as ts
from tilescout.backends.cuda import lock
from tilescout.deploy.cuda.launch_plan import IMAGE_SEPARATOR
from tilescout.deploy.kernel import Kernel

STREAM = 7


@pytest.fixture
def driver(monkeypatch):
    yield (fake := Driver(monkeypatch))
    # All that the test holds must be released before the stand-in goes.
    last = Tensor(0)
    freed = last.freed
    adding_kernel()(last, last, out=last)
    del last
    for stream in list(fake.streams):
        fake.finish(stream)
    assert freed.wait(30)
    gc.collect()


@pytest.fixture
def cupy(driver, monkeypatch):
    """As much of CuPy as a call uses, with STREAM current."""

    class Array(Tensor):
        def __dlpack__(self, stream=None, **_):
            if STREAM in driver.capturing and stream not in (-1, STREAM):
                raise RuntimeError("the default stream may not wait for a capture")
            return super().__dlpack__()

    current = types.SimpleNamespace(get_current_stream=lambda ordinal: types.SimpleNamespace(ptr=STREAM))
    monkeypatch.setitem(sys.modules, "cupy", module := types.SimpleNamespace(ndarray=Array, cuda=current))
    return module


@pytest.fixture
def torch(driver, monkeypatch):
    """As much of PyTorch as a call uses, with STREAM current."""
    import tvm_ffi  # noqa: F401  (it looks for the real one as it loads)

    class TorchTensor(Tensor):
        layout, device, dtype, shape, is_cuda, requires_grad = "strided", ("cuda", 0), "float32", (SIZE,), True, False
        exports = 0

        def __dlpack__(self, **_):
            TorchTensor.exports += 1
            return super().__dlpack__()

        def is_contiguous(self):
            return True

        def data_ptr(self):
            return self.memory.ctypes.data

        def new_empty(*_, **options):
            return TorchTensor(0)

    module = types.SimpleNamespace(
        Tensor=TorchTensor,
        nn=types.SimpleNamespace(Parameter=TorchTensor),
        device=lambda *names: names,
        empty=TorchTensor.new_empty,
        strided=TorchTensor.layout,
        float32=TorchTensor.dtype,
        _C=types.SimpleNamespace(_cuda_getCurrentRawStream=lambda ordinal: STREAM, _cuda_getDevice=lambda: 0),
    )
    monkeypatch.setitem(sys.modules, "torch", module)
    return module


@pytest.mark.parametrize("case", ["new", "out", "misaligned", "in place", "bound"])
def test_later_calls_on_torch_tensors_skip_dlpack_unless_they_need_a_copy(driver, torch, case):
    kernel, one = adding_kernel(), torch.Tensor(1)
    first = kernel(one, one)
    a, b = torch.Tensor(2, offset=int(case == "misaligned")), torch.Tensor(3)
    if case == "bound":
        kernel = kernel.bind(b=np.full(SIZE, 3, "f"))
        first = kernel(one)
    exports, out = torch.Tensor.exports, {"out": torch.Tensor(0), "in place": a}.get(case)
    result = kernel(a, out=out) if case == "bound" else kernel(a, b, out=out)
    driver.finish(STREAM)
    assert (result.memory == 5).all() and result is not first and out in (None, result)
    assert (torch.Tensor.exports > exports) == (case in ("misaligned", "in place"))


@pytest.mark.parametrize("offset", [0, 1], ids=["in place", "copied"])
def test_foreign_tensors_are_held_until_the_kernel_has_run(driver, offset):
    tensors = [Tensor(value, offset) for value in (1, 2, 0)]
    freed, kernel = [each.freed for each in tensors], adding_kernel()
    kernel(tensors[0], tensors[1], out=tensors[2])
    kernel(tensors[0], tensors[1], out=(kept := Tensor(0)))
    del tensors, kernel
    assert not any(each.wait(0.02) for each in freed)
    driver.finish(0)
    assert (kept.memory == 3).all()
    assert all(each.wait(30) for each in freed), "and no longer"


def test_a_bound_foreign_tensor_is_copied_at_once(driver):
    tensor = Tensor(2)
    freed, kernel = tensor.freed, adding_kernel().bind(b=tensor)
    del tensor
    assert freed.is_set()
    np.testing.assert_array_equal(kernel(np.ones(SIZE, "f")), np.full(SIZE, 3))


@pytest.mark.parametrize("first", ["cupy", "foreign"])
def test_a_call_falls_in_order_on_the_stream_of_every_operand(driver, cupy, first):
    operands, out = [cupy.ndarray(0), Tensor(0)], Tensor(0)
    driver.queue(STREAM, lambda: operands[0].memory.fill(1))
    driver.queue(0, lambda: operands[1].memory.fill(2))
    adding_kernel()(*(operands if first == "cupy" else operands[::-1]), out=out)
    driver.finish(0)
    assert (out.memory == 3).all()


@pytest.mark.parametrize("foreign", [False, True])
def test_cupy_operands_are_captured(driver, cupy, foreign):
    kernel, a, b, out = adding_kernel(), cupy.ndarray(1), (Tensor if foreign else cupy.ndarray)(2), cupy.ndarray(0)
    freed = b.freed
    driver.capturing.add(STREAM)
    kernel(a, b, out=out)
    [launch] = driver.streams[STREAM]
    assert not driver.streams[0]
    if foreign:
        del b
        assert not freed.wait(0.02), "a graph reads it at each replay"
    launch()
    assert (out.memory == 3).all()


def test_a_kernel_that_needs_more_shared_memory_than_the_gpu_has_says_so(driver):
    ones = np.ones(SIZE, "f")
    assert (adding_kernel(99 << 10)(ones, ones) == 2).all()
    with pytest.raises(ts.TargetError, match=r"sm_86.*needs 138,240 bytes of shared memory.*allows 101,376"):
        adding_kernel(135 << 10)(ones, ones)


def test_ptx_serves_a_gpu_that_the_cubin_does_not(driver):
    ones = np.ones(SIZE, "f")
    assert (adding_kernel(code=b"cubin" + IMAGE_SEPARATOR + b"code")(ones, ones) == 2).all()
    with pytest.raises(ts.TargetError, match=r"does not load.*sm_86.*209"):
        adding_kernel(code=b"cubin")(ones, ones)


@pytest.fixture
def common(driver, tmp_path, monkeypatch):
    """The folder that all users share."""
    monkeypatch.setattr(lock, "_COMMON_FOLDER", folder := tmp_path / "common")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder.mkdir()
    return folder


def takes_turns(change=lambda: None):
    """Whether a second search, started after `change`, waits for the first."""
    entered = threading.Event()

    def search():
        with lock.exclusive():
            entered.set()

    with lock.exclusive():
        change()
        (second := threading.Thread(target=search)).start()
        waited = not entered.wait(0.3)
    second.join()
    assert entered.is_set()
    return waited


@pytest.mark.parametrize("visible", ["0", "0,1", "GPU-6669"])
def test_one_gpu_has_one_lock_however_it_is_named(common, monkeypatch, visible):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def another_job():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr(tempfile, "tempdir", str(common))
        monkeypatch.setattr(os, "getuid", lambda: 4321)

    assert takes_turns(another_job)
    assert [each.stat().st_mode & 0o777 for each in common.iterdir()] == [0o666]


def test_another_gpu_has_another_lock(common):
    with lock.exclusive(), pytest.MonkeyPatch.context() as patch:
        Driver(patch, b"second")
        with lock.exclusive():
            assert len([*common.iterdir()]) == 2


def test_the_lock_works_where_it_needs_a_writable_file(common, monkeypatch):
    def as_on_nfs(descriptor, operation, flock=fcntl.flock):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    assert takes_turns()


def test_another_users_private_file_does_not_stop_a_search(common, monkeypatch):
    def as_another_user(path, flags, *more, open=os.open):
        if str(path).startswith(str(common)):
            raise PermissionError(errno.EACCES, "Permission denied")
        return open(path, flags, *more)

    monkeypatch.setattr(os, "open", as_another_user)
    assert takes_turns()


def test_a_file_system_without_locks_gives_a_warning(common, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.warns(UserWarning, match="No locks available"), lock.exclusive():
        pass


def test_each_of_several_outputs_reaches_its_own_destination(driver):
    # As far as the call knows, `b` is an output. The stand-in adds what it held.
    adding = adding_kernel()._artifact
    a, b = adding.inputs
    kernel = Kernel.create(dataclasses.replace(adding, inputs=(a,), output=b, more_outputs=(adding.output,)), {})
    first, second = kernel(np.ones(SIZE, "f"))
    assert (first == 0).all() and (second == 1).all()
    direct, strided = Tensor(2), np.zeros(2 * SIZE, "f")[::2]
    assert kernel(np.ones(SIZE, "f"), out=(direct, strided))[1] is strided and (strided == 3).all()
