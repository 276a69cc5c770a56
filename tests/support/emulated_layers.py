"""Run a model of light layers as its CUDA kernels, on the emulator."""

import cuda_emulator
import numpy as np
from scipy import special

import tilescout as ts
from tilescout.deploy.cuda.launch_plan import LaunchPlan
from tilescout.graph.onnx.reader import OnnxFile
from tilescout.graph.passes.optimise import optimised_graph
from tilescout.ir.dtypes import numpy_type
from tilescout.ir.sizes import evaluate
from tilescout.schedules.cuda.common.writer import PLAN
from tilescout.search.space import Space

TARGET = ts.target("cuda:sm_80")
LIBRARY = {name: getattr(np, name) for name in ("exp", "log", "sqrt", "floor", "ceil", "fmod", "copysign")}
LIBRARY |= {"pow": np.power, "nearbyint": np.rint, "erf": special.erf, "erfc": special.erfc}
for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    LIBRARY |= {name: getattr(np, name), f"a{name}": getattr(np, f"arc{name}")}
# As in C: max and min pass over a NaN, and integers divide toward zero.
BINARY = {"Max": np.fmax, "Min": np.fmin}
BINARY["Div"] = lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


class Grid(cuda_emulator.Grid):
    def translate(self, node):
        if (kind := type(node).__name__) in BINARY:
            return self.applied(BINARY[kind], node.a, node.b)
        return self.applied(np.logical_not, node.a) if kind == "Not" else super().translate(node)

    def applied(self, function, *nodes):
        parts = list(map(self.translate, nodes))
        return lambda mask: function(*(each(mask) for each in parts))

    def Call(self, node):
        name, arguments = node.op.name.rpartition(".")[2], list(node.args)
        if name == "call_pure_extern":
            name = arguments.pop(0).value.removesuffix("f" if node.ty.dtype.bits == 32 else "")
        if name == "large_uint_imm":
            return lambda mask: np.uint64(arguments[0].value + (arguments[1].value << 32))
        return self.applied(LIBRARY[name], *arguments) if name in LIBRARY else super().Call(node)

    def AllocBuffer(self, node):
        form = node.buffer.ty
        self.cell(node.buffer)[0] = np.zeros((int(form.shape[0]), self.thread.size), str(form.dtype.dtype))
        return lambda mask: None


def run_layer(work, inputs, knobs=None, sizes=None, target=TARGET):
    """With the default knobs, or the legal ones nearest to those given."""
    space = Space(work, target)
    name, family = next(iter(space.families.items()))
    module = family.schedule(work, target, space.nearest(name, knobs or {}).knobs).module
    work = work.at(sizes or {})
    plan, operands = LaunchPlan.from_text(module.attrs[PLAN]), work.inputs
    memories = {each.name: np.array(x).reshape(-1).view(np.uint8) for each, x in zip(operands, inputs, strict=True)}
    for name, size in {**plan.workspaces, **{each.name: each.bytes for each in work.outputs}}.items():
        memories[name] = np.full(size, cuda_emulator.POISON, np.uint8)
    with np.errstate(all="ignore"):
        for launch in plan.launches("main", sizes or {}):
            Grid(module[launch.kernel], launch, memories)
    results = [memories[each.name].view(numpy_type(each.dtype)) for each in work.outputs]
    return tuple(results) if len(results) > 1 else results[0]


def run(proto, inputs, shapes=None, sizes=None, target=TARGET):
    graph = optimised_graph(OnnxFile.read(proto), shapes, target, None)
    values = {graph.inputs[name]: array for name, array in inputs.items()}
    sizes = dict(sizes or {})
    for tensor in graph.order():
        operands, shape = [values[each] for each in tensor.inputs], evaluate(tensor.shape, sizes)
        if tensor.op == "measure":
            sizes[tensor["name"]] = operands[0].item()
        elif tensor.op == "kernel":
            values[tensor] = run_layer(tensor["work"], operands, sizes=sizes, target=target).reshape(shape)
        elif tensor.op != "input":
            values[tensor] = tensor.data if tensor.known else operands[0].reshape(shape)
    return {name: values[tensor] for name, tensor in graph.outputs.items()}
