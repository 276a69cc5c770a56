import pytest

import tilescout as ts
from tilescout.logs.store import Store
from tilescout.search.session import Session
from tilescout.space import Space


@pytest.mark.parametrize(
    "text",
    [
        "matmul:m=96,n=512,k=384,const_b=1",
        "conv2d:n=1,ic=32,h=28,w=28,oc=64,kernel=3,pad=1",
        "attention:batch=1,heads=4,q_len=96,kv_len=96,dim=64",
    ],
)
def test_shipped_records_give_an_empty_log_a_prior(text):
    space = Space(ts.workload(text), ts.target("cpu:avx512vnni", 2))
    assert Session(space, Store(), trials=4).strategy.model.fitted


def test_they_never_stand_in_for_a_cpus_own_defaults():
    assert ts.build("matmul:m=256,n=256,k=256", threads=2).origin == "default"
