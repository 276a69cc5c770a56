"""Sessions of one model, `out=`, and device tensors."""

import threading
from concurrent.futures import ThreadPoolExecutor

import fake_driver
import numpy as np
import pytest
from onnx_models import encoder, model, normal, reference

import tilescout as ts
from tilescout.deploy import Model
from tilescout.deploy.archive import Archive
from tilescout.deploy.cuda import launch_plan
from tilescout.deploy.cuda.device_arrays import DeviceArray
from tilescout.deploy.execution_plan import ExecutionPlan, Step, TensorSlot

WEIGHT = np.arange(8, dtype=np.float32)


@pytest.fixture(scope="module")
def scaling():
    proto = model("(float[n, 8] x) => (float[n, 8] y, float[n, 8] z)", "y = Mul(x, w) z = Neg(x)", w=WEIGHT)
    return ts.compile(proto, shapes={"n": "1..9000"}, check=False)


def test_sessions_share_the_weights_and_run_beside_each_other(scaling):
    sessions, start = [scaling.session() for _ in range(3)], threading.Barrier(3)

    def serve(number):
        start.wait()
        batches = (np.full((rows + number, 8), number + rows, np.float32) for rows in [8000, 3, 500] * 10)
        return all(np.array_equal(sessions[number](x)["y"], x * WEIGHT) for x in batches)

    # No session needs the model's own turn.
    with scaling._lock, ThreadPoolExecutor(3) as pool:
        assert all(pool.map(serve, range(3)))
    theirs, ours = sessions[0]._executor._memories, scaling._executor._memories
    shared = {name for name in ours if np.shares_memory(ours[name], theirs[name])}
    assert shared == scaling._archive.constants.keys()


def test_out_may_be_strided_or_an_input(scaling):
    x, y = normal(3, 8), np.zeros((8, 3), np.float32).T
    original = x.copy()
    results = scaling(x, out={"y": y, "z": x})
    assert results["y"] is y
    assert results["z"] is x
    np.testing.assert_array_equal([y, x], [original * WEIGHT, -original])
    np.testing.assert_array_equal(scaling(original, out={"y": y})["z"], -original)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"y": np.zeros((4, 8), np.float32)}, r"y has shape \(4, 8\)"),
        ({"y": np.zeros((3, 8))}, "y is float64"),
        ({"y": np.broadcast_to(WEIGHT, (3, 8))}, "read-only"),
        ({"why": np.zeros((3, 8), np.float32)}, "no output why"),
        (np.zeros((3, 8), np.float32), "out must be a dict"),
    ],
)
def test_a_wrong_out(scaling, out, message):
    with pytest.raises(ts.OperandError, match=message):
        scaling(normal(3, 8), out=out)


def test_an_input_may_be_named_out():
    compiled = ts.compile(model("(float[8] out) => (float[8] y)", "y = Neg(out)"), check=False)
    np.testing.assert_array_equal(compiled(out=WEIGHT)["y"], -WEIGHT)


def test_device_tensors_stay_on_the_device(monkeypatch):
    driver = fake_driver.Driver(monkeypatch)
    launch = launch_plan.Launch("add", (1, 1, 1), (32, 1, 1), ("a", "b", "out"))
    library = np.frombuffer(launch_plan.pack(launch_plan.LaunchPlan({"main": (launch,)}), b"code"), np.uint8)
    a, b, out = (TensorSlot(name, (fake_driver.SIZE,), "float32", memory=name) for name in launch.arguments)
    buffers, step = dict.fromkeys(launch.arguments, a.bytes), Step("library", "main", (a, b, out), {})
    plan = ExecutionPlan("add", "cuda", "cuda", 1, buffers, (a, b), (out,), (), (), (step,))
    compiled = Model(Archive("model", plan.to_json(), b"", {"library": library}, "", ()))

    result = compiled(DeviceArray.from_numpy(WEIGHT), WEIGHT)["out"]
    assert isinstance(result, DeviceArray)
    assert any(driver.streams.values()), "the call waited"
    np.testing.assert_array_equal(result.numpy(), 2 * WEIGHT)
    # These are freed as the call returns.
    assert compiled.session()(fake_driver.Tensor(1), fake_driver.Tensor(2), out=result)["out"] is result
    np.testing.assert_array_equal(result.numpy(), 3)


@pytest.mark.gpu
def test_pytorchs_tensors_on_its_own_stream():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    proto, inputs = encoder()
    compiled = ts.compile(proto, "cuda", shapes={"batch": "1..4", "length": "1..64"})

    def serve(length):
        session, short = compiled.session(), {name: x[:, :length] for name, x in inputs.items()}
        expected, out = reference(proto, short)["y"], torch.empty(2, length, 70, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            given = {name: torch.from_numpy(x).cuda()[:, :length] for name, x in inputs.items()}
            results = [session(**given)["y"], session(**given)["y"], session(**given, out=out)["y"]]
            assert results[-1] is out
            for each in results:
                assert each.is_cuda
                np.testing.assert_allclose(each.cpu().numpy(), expected, atol=5e-3 * np.abs(expected).max())

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, (21, 1, 9)))
