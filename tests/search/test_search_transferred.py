"""What `build` takes for a shape with no record, from records of near shapes."""

import pytest
from tvm import te, topi

import tilescout as ts
from tilescout.backends.cpu.target import INSTRUCTION_SETS, Cpu
from tilescout.backends.cuda.target import TYPICAL
from tilescout.logs.record import Record, fastest
from tilescout.logs.store import SHIPPED, Store
from tilescout.search.space import Space
from tilescout.search.transferred import transferred

CPU = Cpu("cpu", "recorded", INSTRUCTION_SETS["avx512vnni"], 48 << 10, 1280 << 10, 48 << 20, 1)
HOPPER = TYPICAL["sm_90"]


def picked(text, target):
    space = Space(ts.workload(text), target)
    return transferred(space, Store())[0], space.defaults()[0]


def log(text, target, **seconds):
    """For each family, its default at this time, and a few slower points."""
    space = Space(ts.workload(text), target)
    for family, least in seconds.items():
        default = space.nearest(family, {})
        for place, each in enumerate([default, *space.neighbours(default)][:12]):
            trial = {"family": family, "knobs": each.knobs, "outcome": "ok", "seconds": least * (1 + place / 9)}
            Store().append(Record(workload=space.work.key, target=target.identity, **trial))


@pytest.mark.parametrize(
    "text",
    [
        "conv2d:n=32,ic=256,h=28,w=28,oc=256,kernel=3,pad=1,groups=32,layout=nhwc,dtype=float16",
        "conv2d:n=4,ic=1024,h=14,w=14,oc=256,kernel=1,layout=nhwc,dtype=float16",
        "attention:batch=2,heads=32,q_len=1,kv_len=8192,dim=128,kv_heads=8,dtype=bfloat16",
        "matmul:m=512,n=2048,k=2048",
    ],
)
def test_a_gpu_keeps_its_default_beside_a_shipped_record_of_another_size(text):
    pick, default = picked(text, HOPPER)
    assert pick == default


def test_a_gpu_takes_a_record_that_differs_only_in_its_epilogue():
    text = "conv2d:n=32,ic=128,h=56,w=56,oc=128,kernel=3,stride=2,pad=1,layout=nhwc,dtype=float16"
    pick, default = picked(f"{text},act=relu", HOPPER)
    assert pick == fastest(Store(SHIPPED).records(ts.workload(text).key)).candidate != default


@pytest.mark.parametrize("m", [1, 4, 32, 512])
def test_a_search_of_one_family_leaves_the_other_shapes_their_own(m):
    text = "matmul:m={},n=14336,k=4096,dtype=bfloat16,weights=int4,group=128"
    log(text.format(16), HOPPER, stream=1e-5)
    log(text.format(64), HOPPER, stream=3e-5)
    pick, default = picked(text.format(m), HOPPER)
    assert pick == default


def test_a_gpu_takes_it_for_a_definition_whatever_the_order_of_its_parameters():
    a, b, bias = (te.placeholder(shape) for shape in ((1500, 700), (700, 2500), (2500,)))
    product = topi.nn.matmul(a, b)
    out = te.compute(product.shape, lambda i, j: product[i, j] + bias[j])
    best = fastest(Store(SHIPPED).records("matmul:m=1500,n=2500,k=700")).candidate
    for operands in ([a, b, bias], [bias, b, a]):
        pick, default = picked([*operands, out], HOPPER)
        assert pick == best != default


def test_a_family_that_never_met_the_default_is_not_taken_for_another_epilogue():
    text = "matmul:m=1,n=2048,k=2048,weights=int4,group=32"
    log(text, CPU, coded_panels=6e-4)
    assert picked(f"{text},bias=1", CPU)[0].family == "coded_stream"


def test_a_family_that_won_where_it_is_the_default_stays_there():
    text = "matmul:m={},n=4096,k=1024,weights=int4,group=32"
    log(text.format(4), CPU, coded_stream=1e-4, coded_panels=3e-4)
    assert picked(text.format(48), CPU)[0].family == "coded_panels"


def test_a_family_that_beat_the_same_default_is_taken():
    text = "conv2d:n=1,ic=128,h=28,w=28,oc={},kernel=3,pad=1,layout=nhwc"
    log(text.format(128), CPU, winograd=3e-3, direct=1e-3)
    assert [each.family for each in picked(text.format(192), CPU)] == ["direct", "winograd"]
