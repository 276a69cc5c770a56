"""Workloads that between them reach every path of the CUDA families, for the emulator and for a real GPU."""

import numpy as np

MATMULS = [
    "matmul:m=70,n=45,k=37,bias=1,act=gelu,residual=1",
    "matmul:m=33,n=64,k=520,batch=2,trans_b=1",
    "matmul:m=64,n=64,k=24,dtype=float16",
    "matmul:m=16,n=104,k=1032,dtype=bfloat16,trans_b=1,const_b=1,bias=1,act=relu",
    "matmul:m=130,n=1,k=45,dtype=float16,out_dtype=float32,const_b=1",
    "matmul:m=40,n=72,k=48,dtype=int8,trans_b=1",
    "matmul:m=19,n=22,k=300,dtype=uint8,zero_point=131,out_dtype=uint8,out_zero_point=9,bias=1,act=relu",
    "matmul:m=20,n=32,k=32,dtype=int8,zero_point=-3,out_dtype=float16,bias=1,residual=1",
    "matmul:m=3,n=131,k=150,batch=2,dtype=bfloat16,bias=1,act=relu",
    "matmul:m=9,n=37,k=601,trans_b=1,dtype=float16,residual=1",
    "matmul:m=4,n=4,k=0,bias=1,dtype=float16",
    "matmul:m=0,n=4,k=4",
]
CODED = [
    "matmul:m=3,n=40,k=576,dtype=bfloat16,weights=int4,group=128,bias=1,act=silu",
    "matmul:m=19,n=17,k=203,dtype=float16,weights=int8,group=32,weight_zeros=1,residual=1",
    "matmul:m=5,n=9,k=21,weights=int4,group=7,weight_zeros=1",
]
CONVOLUTIONS = [
    "conv2d:n=2,ic=16,h=7,w=6,oc=24,kernel=3,pad=1,layout=nhwc,dtype=float16,bias=1,act=relu",
    "conv2d:n=2,ic=3,h=6,w=6,oc=10,kernel=3,stride=2,pad=same,dtype=bfloat16,residual=1",
    "conv2d:n=1,ic=16,h=9,w=8,oc=6,kernel=2x3,dilation=2x1,pad=1x0x2x1,groups=2,layout=nhwc,bias=1",
    "conv2d:n=1,ic=32,h=5,w=5,oc=8,kernel=3,pad=1,dtype=uint8,zero_point=77,out_dtype=int8,bias=1",
    "conv2d:n=2,ic=16,h=9,w=5,oc=16,groups=16,kernel=3,stride=2,pad=1,layout=nhwc,dtype=float16,bias=1",
    "conv2d:n=1,ic=3,h=8,w=7,oc=6,groups=3,kernel=3,dilation=2,pad=2,dtype=int8,zero_point=-5",
    "conv2d:n=1,ic=1,h=1,w=1,oc=1,kernel=3,pad=1,dtype=float16",
    "conv2d:n=2,ic=24,h=5,w=11,oc=48,groups=3,kernel=3,pad=1,layout=nhwc,dtype=float16,bias=1,act=relu,residual=1",
    "conv2d:n=1,ic=64,h=9,w=40,oc=32,groups=4,kernel=2x3,stride=2x1,dilation=1x2,pad=1x0x0x2,layout=nhwc,dtype=bfloat16",
    "conv2d_transpose:n=1,ic=12,h=4,w=3,oc=10,groups=2,kernel=3,stride=2,pad=1,output_pad=1,dtype=float16,bias=1",
]
ATTENTIONS = [
    "attention:batch=1,heads=2,q_len=70,kv_len=90,dim=24,v_dim=40,causal=1,dtype=float16",
    "attention:batch=2,heads=4,kv_heads=2,q_len=9,kv_len=5,dim=7,v_dim=3,causal=1,mask=1,layout=blhd",
    "attention:batch=1,heads=2,kv_heads=1,q_len=5,kv_len=64,dim=64,mask=add,scale=-0.3,dtype=bfloat16,out_dtype=float32",
    "attention:batch=2,heads=4,kv_heads=1,q_len=1,kv_len=600,dim=32,page=24,layout=blhd,dtype=bfloat16",
    "attention:batch=3,heads=1,q_len=3,kv_len=260,dim=16,lengths=1,causal=1,mask=1,dtype=float16",
    "attention:batch=2,heads=2,kv_heads=1,q_len=3,kv_len=400,dim=16,page=24,window=130,softcap=2,dtype=float16",
    "attention:batch=2,heads=2,kv_heads=1,q_len=90,kv_len=100,dim=8,window=20,mask=1,mask_heads=1,dtype=float16",
]
ALL = MATMULS + CODED + CONVOLUTIONS + ATTENTIONS
# Several of the largest tiles, with ragged edges: too much for the emulator.
LARGE = [
    "matmul:m=1100,n=1300,k=520",
    "matmul:m=1100,n=1304,k=520,dtype=bfloat16,bias=1,act=gelu",
    "matmul:m=70,n=1304,k=2112,dtype=bfloat16,weights=int4,group=64,weight_zeros=1",
    "matmul:m=600,n=520,k=2064,dtype=int8,trans_b=1",
    "conv2d:n=8,ic=64,h=28,w=28,oc=136,kernel=3,pad=1,layout=nhwc,dtype=float16,bias=1,act=relu",
    "attention:batch=2,heads=8,kv_heads=4,q_len=700,kv_len=700,dim=128,causal=1,dtype=float16",
    "attention:batch=4,heads=8,kv_heads=2,q_len=1,kv_len=3000,dim=128,lengths=1,dtype=bfloat16",
]


def reference(work, inputs):
    import kernels

    return getattr(kernels, "convolution" if work.op.startswith("conv") else work.op)(work, inputs)


def assert_right(work, actual, expected):
    assert (abs(actual.astype(float) - expected) <= work.tolerance(expected)).all()


def hard_inputs():
    """Each workload, its operands, and the exact result."""
    identity, counting = np.eye(46, dtype=np.float32), np.arange(46 * 46, dtype=np.float32).reshape(46, 46)
    yield "matmul:m=46,n=46,k=46", {"a": identity, "b": counting}, counting
    for dtype, left, right in (("uint8", 255, 127), ("int8", -128, -128)):
        extremes = {"a": np.full((5, 256), left, dtype), "b": np.full((256, 9), right, np.int8)}
        yield f"matmul:m=5,n=9,k=256,dtype={dtype}", extremes, np.full((5, 9), 256 * left * right)
    values = np.repeat(np.arange(0, 8, 2, dtype=np.float16), 16).reshape(1, 1, 4, 16)
    means = np.repeat(np.arange(4), 16).reshape(values.shape)
    head = "attention:batch=1,heads=1,q_len=4,kv_len=4,dim=16,dtype=float16"
    far = {"q": np.full_like(values, 5), "k": np.full_like(values, -10), "v": values}
    yield f"{head},causal=1", far, means
    mask = np.tri(4, dtype=bool)[None, None] & np.array([1, 1, 0, 1], bool)[:, None]
    yield f"{head},mask=1", far | {"mask": mask}, means * np.array([1, 1, 0, 1])[:, None]
    # The last key is NaN, and every query hides it.
    poisoned = {"k": np.where(np.arange(4)[:, None] < 3, far["k"], np.float16("nan"))}
    terms = np.where(np.tri(4, dtype=bool) & (np.arange(4) < 3), 2, -np.inf).astype(np.float16)[None, None]
    yield f"{head},mask=fill", far | poisoned | {"mask": terms}, np.minimum(means, 2)
    # What lies past a sequence's end may be anything.
    stale = {name: np.where(np.arange(4)[:, None] < 2, far[name], np.float16("nan")) for name in "kv"}
    yield f"{head},lengths=1", far | stale | {"lengths": np.array([2], np.int32)}, np.ones(values.shape)
