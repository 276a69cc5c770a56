"""`torch.compile(backend="tilescout")` against PyTorch's own results."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilescout as ts

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from tilescout.torch_backend import backend, reports  # noqa: E402
from tilescout.torch_backend.weights import CAN_MOVE_STORAGE, Watch  # noqa: E402

_GPU = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")])
on_each_device = pytest.mark.parametrize("device", ["cpu", _GPU])
pytestmark = pytest.mark.filterwarnings("error:PyTorch runs")


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


def compiled(function, dynamic=None, **options):
    """The backend's own check is off, so that it cannot hide a wrong result behind PyTorch's."""
    return torch.compile(function, backend=backend, dynamic=dynamic, options={"check": False} | options)


def assert_same(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def layers():
    return [layer["op"] for report in reports() for region in report.regions for layer in region]


def builds():
    return sum(report.builds for report in reports())


class Block(nn.Module):
    """A layer of a decoder, with grouped heads and a rotary embedding."""

    def __init__(self):
        super().__init__()
        self.norm, self.angles = nn.RMSNorm(64, eps=1e-6), nn.Buffer(torch.randn(64, 16))
        self.q, self.k, self.v, self.out = (nn.Linear(64, size) for size in (64, 32, 32, 64))

    def forward(self, x):
        normal, angles = self.norm(x), self.angles[: x.shape[1]]
        q, k, v = (each(normal).unflatten(2, (-1, 16)).transpose(1, 2) for each in (self.q, self.k, self.v))
        q, k = (y * angles.cos() + torch.cat([-y[..., 8:], y[..., :8]], -1) * angles.sin() for y in (q, k))
        k, v = (y[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for y in (k, v))
        return x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def test_the_entry_point_names_the_backend():
    x, linear = torch.randn(4, 8), nn.Linear(8, 8)
    assert_same(torch.compile(linear, backend="tilescout")(x), linear(x))
    assert layers() == ["matmul"]


@on_each_device
def test_a_decoder_layer_is_one_region_with_no_copies(device):
    block, x = Block().to(device, torch.bfloat16), torch.randn(2, 16, 64).to(device, torch.bfloat16)
    assert_same(compiled(block, fallback=False)(x), block(x), 0.04)
    rotary = "multiply+add"
    assert layers() == ["rms_norm", "matmul", rotary, "matmul", rotary, "matmul", "attention", "matmul"]
    assert "kv_heads=2" in str(reports()[0].regions)


@on_each_device
@pytest.mark.parametrize("autocast", [False, True])
def test_padding_and_batch_norm_join_a_convolution_of_channels_last_images(device, autocast):
    norm = nn.BatchNorm2d(16)
    model = nn.Sequential(nn.ZeroPad2d((0, 2, 1, 0)), nn.Conv2d(8, 16, 3, 2, 1), norm, nn.ReLU()).to(device).eval()
    for each in (*norm.parameters(), norm.running_mean, norm.running_var):
        each.uniform_(0.5, 2)
    x = torch.randn(2, 9, 9, 8, device=device).permute(0, 3, 1, 2)
    with torch.autocast(device, enabled=autocast):
        ours, theirs = compiled(model, fallback=False)(x), model(x)
    assert_same(ours, theirs, 0.04 if autocast else 1e-4)
    assert ours.stride() == theirs.stride()
    assert layers() == ["cast"] * autocast + ["conv2d"]


@on_each_device
def test_a_gate_is_one_kernel(device):
    # With long sums in float32, the kernel's own check must allow for one sum's error times the other sum.
    dtype = torch.float16 if device == "cuda" else torch.float32
    gate, up = (nn.Linear(576, 512, bias=False).to(device, dtype) for _ in range(2))
    x = torch.randn(2, 40, 576).to(device, dtype)

    def swiglu(x):
        return F.silu(gate(x)) * up(x)

    assert_same(compiled(swiglu)(x), swiglu(x), 0.01)
    assert layers() == ["einsum"]


@pytest.mark.parametrize("device", [_GPU])
def test_replayed_graphs_follow_their_tensors_and_streams(device):
    linears = [nn.Linear(64, 64).to(device, torch.float16) for _ in range(3)]

    def function(x, gain):
        q, k, v = (each(x).view(1, -1, 2, 32).transpose(1, 2) for each in linears)
        y = F.scaled_dot_product_attention(q, k, v)
        return y, y.clone(), y * gain, x.clone(), torch.ones_like(x).cumsum(0)

    fast, flat = compiled(function, fallback=False), torch.empty(2 * 80 * 64, device=device, dtype=torch.float16)
    gain = torch.ones(())
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            for start in (0, 8, 1) * 5:
                x = flat.normal_()[start : start + 80 * 64].view(80, 64)
                assert_same(fast(x, gain.uniform_()), function(x.clone(), gain), 0.01)
            linears[1].bias.data[3].add_(2)
        torch.cuda.synchronize()
    assert (layers().count("einsum"), builds()) == (1, 2)


@pytest.mark.parametrize("cached", [False, True])
def test_a_packed_projection_is_split_unless_its_result_is_kept(cached):
    packed, x = nn.Linear(8, 48), torch.randn(2, 5, 8)

    def attend(x):
        q, k, v = packed(x).view(2, 5, 3, 2, 8).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2), k if cached else None

    assert_same(compiled(attend, fallback=False)(x), attend(x))
    assert layers().count("matmul") == 1 if cached else layers() == ["matmul"] * 3 + ["attention"]


@on_each_device
def test_masks_of_attention(device):
    def attend(q, k, visible, bias):
        spelt = ((q @ k.mT) / 2).masked_fill(~visible, -torch.inf).softmax(-1) @ k
        forms = ({"attn_mask": visible}, {"attn_mask": bias, "scale": 0.5}, {})
        return spelt, *(F.scaled_dot_product_attention(q, k, k, **form) for form in forms)

    q, k, bias = (torch.randn(2, 2, *shape, device=device).half() for shape in ((8, 16), (16, 16), (8, 16)))
    visible = torch.rand(2, 1, 8, 16, device=device) < 0.7
    assert_same(compiled(attend, fallback=False)(q, k, visible, bias), attend(q, k, visible, bias), 0.01)
    assert [each for each in layers() if each != "where"] == ["attention"] * 4


def _arithmetic(x, y, whole):
    return {
        "promoted": (whole / 2, whole * 0.5, whole > 1.5, whole.int() == whole, x.half() * 1e-9 * 1e9, 2 - x),
        "bytes": (whole.char() * 14) // -5,
        "whole": (whole // 3, whole % -3, torch.div(whole, 3, rounding_mode="trunc"), whole**2, whole.clamp(min=0)),
        "curves": (F.gelu(x), F.hardsigmoid(x), F.elu(x), F.leaky_relu(x, 0.2), F.relu6(x * 9), x.abs().rsqrt(), 2**x),
        "logic": ((x > 0) & ~(y < 0), torch.where(x != y, x, 1), x.log().isnan(), (x > 1).any(1), (x > -2).all()),
        "alpha": torch.sub(x, y, alpha=3),
        "reduced": (x.sum(), x.mean(0, keepdim=True), x.amax((0, 1)), x.var(1), x.norm(dim=1), (x > 0).sum(1)),
        "places": (x.argmax(), *x.min(1), whole.cumsum(1), x.log_softmax(0)),
    }


def _rearrangements(x, y, whole):
    rows, changed = whole[0].abs() % 4, x.clone()
    changed[1:3, -2] = y[:2, 0]
    moved = (x.t(), x[-3:, 1::2], x[-1], x.flip(1), x.repeat(2, 1, 2), x.roll(1, 0), x.tril(), *x.chunk(2, 1), changed)
    joined = (torch.stack([x, y], 1), torch.cat([x, whole]), F.pad(x, (1, -2, 0, 3), value=2))
    cube = x.view(2, 2, 6)
    picked = (x[rows - 4], x[rows, rows], cube[rows % 2, :, rows], x.gather(1, whole.abs() % 6), F.embedding(rows, x))
    return [each + 1 for each in (*moved, *joined, *picked, torch.arange(1, 2, 0.25), torch.ones_like(whole))]


def _images(x, y, whole):
    image, weight = x.view(1, 2, 3, 4), y.view(2, 2, 2, 3)
    return (
        F.max_pool2d(image, 2, ceil_mode=True),
        F.avg_pool2d(image[0], 3, 1, 1, count_include_pad=False),
        F.adaptive_avg_pool2d(image, (1, 2)),
        F.interpolate(image, scale_factor=2),
        F.interpolate(image, (4, 5), mode="bilinear"),
        F.group_norm(image, 2),
        F.layer_norm(image, (3, 4)),
        F.conv_transpose2d(image, weight, stride=2, output_padding=1),
        F.conv1d(x[None], y.view(2, 4, 3), dilation=2, padding=1),
        torch.addmm(x[:, :4], x, y.t(), beta=2, alpha=0.5),
        F.scaled_dot_product_attention(image[:, :, :2], image, image, is_causal=True),
    )


@pytest.mark.parametrize("function", [_arithmetic, _rearrangements, _images])
def test_operators(function):
    inputs = torch.randn(4, 6), torch.randn(6, 4).t().contiguous(), torch.randint(-9, 9, (4, 6))
    assert_same(compiled(function, fallback=False)(*inputs), function(*inputs))


@on_each_device
def test_pytorch_runs_the_rest_and_the_report_says_why(device):
    linear, x = nn.Linear(8, 8).to(device), torch.randn(8, 16, device=device)[:, ::2]

    def function(x):
        y = linear(linear(x).t().sort().values)
        return y[y > 0] * 2, y

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same(compiled(function)(x), function(x))
    (report,) = reports()
    assert (len(report.regions), layers().count("matmul")) == (2, 2)
    assert "PyTorch runs 1 aten.sort.default: it has no converter." in str(report)
    assert "aten.mul.Tensor: a size depends on the values of a tensor" in str(report)
    with pytest.raises(Exception, match=r"fallback=False(.|\n)*aten.sort"):
        compiled(lambda x: x.sort(), fallback=False)(x)


def test_mutation_and_views_behave_as_in_pytorch():
    class Counting(nn.Linear):
        def forward(self, x):
            y = super().forward(x) + self.total
            self.total.add_(1)
            x.mul_(2)
            return x[1:], y, y.t()

    module, x = Counting(8, 8), torch.randn(4, 8)
    module.total = nn.Buffer(torch.zeros(8))
    fast, results = compiled(module), []
    for call in range(3):
        expected, doubled = F.linear(x, module.weight, module.bias) + call, x * 2
        tail, y, turned = fast(x)
        results.append((y, expected))
        assert_same(x, doubled)
        assert (tail.data_ptr(), turned.data_ptr()) == (x[1:].data_ptr(), y.data_ptr())
    assert_same(*zip(*results, strict=True))
    assert builds() == 1


_CHANGES = (
    lambda module: module.weight.mul_(2),
    lambda module: module.weight.data[3, 5].add_(1),
    lambda module: setattr(module.weight, "data", torch.randn_like(module.weight)),
    lambda module: setattr(module, "bias", nn.Parameter(module.bias + 1)),
    lambda module: module.load_state_dict(nn.Linear(8, 8).state_dict()),
)


@on_each_device
def test_changed_parameters_are_never_stale(device):
    linear, x = nn.Linear(8, 8).to(device), torch.randn(4, 8, device=device)
    # Two graphs watch the same weights.
    functions = compiled(linear), compiled(lambda x: linear(x))
    for change in (lambda module: None, *_CHANGES):
        change(linear)
        for function in functions * 2:
            assert_same(function(x), linear(x))
            # It may write, and does not.
            linear.weight.data_ptr()
    assert builds() == 2 * (1 + len(_CHANGES))


@given(
    shape=st.tuples(st.integers(2, 200), st.integers(1, 200)),
    dtype=st.sampled_from([torch.bfloat16, torch.float32, torch.float64]),
    start=st.integers(0, 3),
    change=st.sampled_from([torch.neg, torch.flipud, lambda x: x.put(torch.tensor(x.numel() // 3), x.new_tensor(-1))]),
)
def test_a_watch_tells_a_write_from_a_pointer_that_was_only_taken(shape, dtype, start, change):
    weight = torch.arange(1, start + 1 + shape[0] * shape[1]).to(dtype)[start:].view(shape[::-1]).t()
    watch = Watch([weight])
    weight.data_ptr()
    assert not watch.changed([weight]) and watch.untouched([weight])
    weight.data.copy_(change(weight))
    assert watch.changed([weight]) == {0}


def test_changes_to_inference_tensors_and_to_borrowed_memory_are_seen():
    array, x = np.ones((8, 8), np.float32), torch.randn(4, 8)
    with torch.inference_mode():
        linear = nn.Linear(8, 8)
        linear.weight = nn.Parameter(torch.from_numpy(array))
        fast = compiled(linear)
        for change in (lambda: None, lambda: linear.bias.add_(1), lambda: array.fill(3)):
            change()
            assert_same(fast(x), linear(x))


def test_changes_to_a_mapped_checkpoint_and_through_a_numpy_view_are_seen(tmp_path):
    linear, x = nn.Linear(8, 8), torch.randn(4, 8)
    torch.save(linear.state_dict(), tmp_path / "weights")
    linear.load_state_dict(torch.load(tmp_path / "weights", mmap=True), assign=True)
    fast, views = compiled(linear), []
    fast(x)
    assert ("const_b=1" in str(reports()[0].regions)) == CAN_MOVE_STORAGE
    for change in (
        lambda: linear.weight.data[3, 5].add_(1),
        lambda: views.append(linear.weight.detach().numpy()),
        lambda: views[0].put(29, 7),
    ):
        change()
        assert_same(fast(x), linear(x))


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_encoder_layer(norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True, norm_first=norm_first).eval()
    x, hidden = torch.randn(2, 6, 16), torch.arange(6) > torch.arange(6)[:, None]
    mask = {"src_mask": hidden} if norm_first else {"src_key_padding_mask": hidden[3:5]}
    assert_same(compiled(layer, fallback=False)(x, **mask), layer(x, **mask))
    assert layers().count("attention") == 1


def test_a_weight_that_changes_with_every_call_becomes_an_input():
    linear, x = nn.Linear(8, 8), torch.randn(4, 8)
    fast = compiled(linear)
    for _ in range(6):
        assert_same(fast(x), linear(x))
        linear.bias.add_(1)
    assert builds() == 3


def test_modules_that_share_a_graph_keep_their_own_weights_and_free_them():
    x, modules = torch.randn(4, 8), [nn.Linear(8, 8) for _ in range(3)]
    fast = compiled(lambda module, x: module(x))
    assert_same([fast(each, x) for each in modules * 2], [each(x) for each in modules * 2])
    assert (len(reports()), builds()) == (1, 3)
    storage = weakref.ref(modules.pop().bias.untyped_storage())
    gc.collect()
    assert storage() is None


@on_each_device
def test_dynamic_sizes_share_a_build_until_they_outgrow_it(device):
    linear = nn.Linear(8, 8).to(device)

    def function(x):
        return linear(torch.cat([x, x]))[1:] / x.shape[0]

    fast = compiled(function, dynamic=True, fallback=False)
    for rows, count in ((5, 1), (2, 1), (16, 1), (17, 2), (3, 2)):
        x = torch.randn(rows, 8, device=device)
        assert_same(fast(x), function(x))
        assert builds() == count


def test_a_growing_cache_shares_a_build():
    def step(q, keys, values):
        return F.scaled_dot_product_attention(q, torch.cat([keys, q], 2), torch.cat([values, q], 2))

    fast = compiled(step, fallback=False)
    for length in (3, 5, 6):
        inputs = [torch.randn(1, 2, size, 8) for size in (1, length, length)]
        for each in inputs[1:]:
            torch._dynamo.maybe_mark_dynamic(each, 2)
        assert_same(fast(*inputs), step(*inputs))
    assert builds() == 1


def test_a_size_that_a_layer_needs_ahead_gets_a_build_of_its_own():
    pool = compiled(lambda x: F.avg_pool2d(x, 2), dynamic=True, fallback=False)
    for size in (4, 6, 4):
        x = torch.randn(1, 1, size, size)
        assert_same(pool(x), F.avg_pool2d(x, 2))
    assert builds() == 2


@pytest.mark.parametrize("index", [-1, 10, 2**62])
def test_an_index_out_of_range_is_pytorchs_error(index):
    fast = compiled(nn.Embedding(10, 4))
    assert fast(torch.tensor([0, 9])).shape == (2, 4)
    with pytest.raises(IndexError, match="out of range"):
        fast(torch.tensor([1, index]))


def test_gradients_are_pytorchs_with_a_warning():
    linear, x = nn.Linear(8, 8), torch.randn(4, 8)
    fast = compiled(linear)
    fast(x)
    with torch.enable_grad():
        with pytest.warns(UserWarning, match="no_grad"):
            ours = torch.autograd.grad(fast(x).square().sum(), linear.weight)
        assert_same(ours, torch.autograd.grad(linear(x).square().sum(), linear.weight))


def test_a_wrong_build_is_found_and_not_used(monkeypatch):
    from tilescout.graph.aten.call import CONVERTERS

    monkeypatch.setitem(CONVERTERS, "_softmax", lambda call, x, *_: call.onnx("Softmax", x, axis=0))
    x = torch.randn(4, 8)
    with pytest.warns(UserWarning, match="differs from PyTorch's"):
        assert_same(compiled(lambda x: x.softmax(1), check=True)(x), x.softmax(1))


def test_options_and_tuning_logs(tmp_path):
    linear, x = nn.Linear(16, 16), torch.randn(4, 16)
    with pytest.raises(Exception, match="Did you mean threads"):
        compiled(linear, thread=1)(x)
    options = {"logs": tmp_path / "own", "threads": 1}
    with pytest.raises(ts.TuningError, match="tilescout tune"):
        compiled(linear, require="tuned", **options)(x)
    compiled(linear, trials=1, **options)(x)
    torch.compiler.reset()
    assert_same(compiled(linear, require="tuned", **options)(x), linear(x))
    assert [layer["origin"] for layer in reports()[0].regions[0]] == ["tuned"]


def test_kernels_run_on_pytorchs_threads():
    linear, x = nn.Linear(256, 256), torch.randn(256, 256)
    expected, fast = linear(x), compiled(linear)
    fast(x)

    def call_from_a_new_thread():
        with torch.no_grad():
            # This starts the thread's OpenMP team.
            x.repeat(8, 1).exp()
            before = psutil.Process().num_threads()
            return fast(x), psutil.Process().num_threads() - before

    with ThreadPoolExecutor(1) as pool:
        ours, started = pool.submit(call_from_a_new_thread).result()
    assert_same(ours, expected)
    assert started <= 0
