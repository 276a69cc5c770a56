"""ONNX graphs with shapes and no weights, for planning on an NPU. Each weight names a file that does not exist."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper


def weightless(name, signature, body, weights, **constants):
    """`weights` gives shapes by name."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> {name} {signature} {{ {body} }}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), key) for key, x in constants.items())
    for key, shape in weights.items():
        weight = model.graph.initializer.add(name=key, dims=shape, data_type=onnx.TensorProto.FLOAT)
        weight.data_location = onnx.TensorProto.EXTERNAL
        weight.external_data.add(key="location", value="absent")
    return model


def llama(layers=1, tokens=512, width=2048, hidden=8192, heads=32, kv_heads=8, batch=1, cache=False):
    """Decoder blocks. The defaults are Llama 3.2 1B's. With a `cache`, give a range for `past`, and state="auto"."""
    past, present = (", , past_key#, past_value#", ", present_key#, present_value#") if cache else ("", "")
    dim = width // heads
    shapes = {"wq": (width, width), "wk": (width, kv_heads * dim), "wv": (width, kv_heads * dim), "wo": (width, width)}
    shapes |= {"wg": (width, hidden), "wu": (width, hidden), "wd": (hidden, width), "ga": (width,), "gb": (width,)}
    block = f"""
        a# = RMSNormalization(x#, ga#) q# = MatMul(a#, wq#) k# = MatMul(a#, wk#) v# = MatMul(a#, wv#)
        qr# = RotaryEmbedding<num_heads={heads}>(q#, cos, sin) kr# = RotaryEmbedding<num_heads={kv_heads}>(k#, cos, sin)
        c#{present} = Attention<q_num_heads={heads}, kv_num_heads={kv_heads}, is_causal=1>(qr#, kr#, v#{past})
        o# = MatMul(c#, wo#) r# = Add(o#, x#) b# = RMSNormalization(r#, gb#)
        g# = MatMul(b#, wg#) s# = Sigmoid(g#) t# = Mul(g#, s#) u# = MatMul(b#, wu#) h# = Mul(t#, u#)
        d# = MatMul(h#, wd#) x@ = Add(d#, r#)"""
    weights = _repeated(shapes, layers) | dict.fromkeys(("cos", "sin"), (batch, tokens, dim // 2))
    names = [f"{kind}{number}" for number in range(layers * cache) for kind in ("key", "value")]
    inputs, outputs = (
        "".join(f", float[{batch}, {kv_heads}, {time}, {dim}] {time}_{name}" for name in names)
        for time in ("past", "present")
    )
    x = f"float[{batch}, {tokens}, {width}] x"
    signature = f"({x}0{inputs}) => ({x}{layers}{outputs})"
    return weightless("llama", signature, _stacked(block, layers), weights)


def vit_base(batch):
    """For images of 224 by 224, in patches of 16."""
    shapes = {f"w{x}": (768, 768) for x in "qkvo"} | {"wu": (768, 3072), "wd": (3072, 768), "bu": (3072,)}
    shapes |= dict.fromkeys(("bq", "bk", "bv", "bo", "bd", "ga", "sa", "gb", "sb"), (768,))
    stem = """
        p = Conv<strides=[16, 16]>(images, wp, bp) flat = Reshape(p, patches) tokens = Transpose<perm=[0, 2, 1]>(flat)
        joined = Concat<axis=1>(first, tokens) x0 = Add(joined, positions)"""
    block = "a# = LayerNormalization(x#, ga#, sa#) "
    block += "".join(f"{x}m# = MatMul(a#, w{x}#) {x}# = Add({x}m#, b{x}#) " for x in "qkv")
    block += """
        c# = Attention<q_num_heads=12, kv_num_heads=12>(q#, k#, v#) om# = MatMul(c#, wo#) o# = Add(om#, bo#)
        r# = Add(o#, x#) n# = LayerNormalization(r#, gb#, sb#) um# = MatMul(n#, wu#) u# = Add(um#, bu#) h# = Gelu(u#)
        dm# = MatMul(h#, wd#) d# = Add(dm#, bd#) x@ = Add(d#, r#)"""
    head = "last = LayerNormalization(x12, gl, sl) pooled = Gather<axis=1>(last, zero) y = Gemm(pooled, wc, bc)"
    weights = _repeated(shapes, 12) | dict.fromkeys(("bp", "gl", "sl"), (768,)) | {"wc": (768, 1000), "bc": (1000,)}
    weights |= {"wp": (768, 3, 16, 16), "first": (batch, 1, 768), "positions": (1, 197, 768)}
    signature = f"(float[{batch}, 3, 224, 224] images) => (float[{batch}, 1000] y)"
    body = f"{stem} {_stacked(block, 12)} {head}"
    return weightless("vit_base", signature, body, weights, patches=[batch, 768, 196], zero=0)


def resnet50(batch):
    """The graph that ONNX ships, whose weights are ConstantOfShape, without its final softmax."""
    model = onnx.load(Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx")
    graph = model.graph
    [image] = (each for each in graph.input if each.name == "gpu_0/data_0")
    image.type.tensor_type.shape.dim[0].dim_value = graph.output[0].type.tensor_type.shape.dim[0].dim_value = batch
    [flatten] = (each for each in graph.node if each.op_type == "Reshape")
    flatten.op_type, graph.output[0].name = "Flatten", graph.node.pop().input[0]
    del flatten.input[1]
    return model


def _stacked(block, count):
    return "\n".join(block.replace("#", str(number)).replace("@", str(number + 1)) for number in range(count))


def _repeated(shapes, count):
    return {f"{name}{number}": shape for number in range(count) for name, shape in shapes.items()}
