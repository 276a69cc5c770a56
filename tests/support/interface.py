"""The public interface as plain data, reached through public names alone, so that any release can be described."""

import inspect

import typer.main
from onnx_models import model

import tilescout as ts
from tilescout import cli, deploy, onnx_backend
from tilescout.intrinsics import npu


def public_objects():
    """The modules, and one of each thing that their functions return."""
    work = ts.matmul(m=8, n=16, k=8)
    space = ts.explore(work, threads=1)
    result = ts.tune(work, trials=1, threads=1, strategy="random", family="packed")
    attempt = space.attempt(result)
    race = ts.compare({"mine": attempt}, "numpy", rounds=2)
    image = {"n": 1, "ic": 1, "h": 3, "w": 3, "oc": 1, "kernel": 1}
    return {
        **{"ts": ts, "deploy": deploy, "onnx_backend": onnx_backend, "npu": npu, "Family": ts.Family},
        **{"matmul": work, "conv2d": ts.conv2d(**image), "conv2d_transpose": ts.conv2d_transpose(**image)},
        "attention": ts.attention(batch=1, heads=1, q_len=1, kv_len=1, dim=1),
        **{f"{kind} target": ts.target(kind) for kind in ("cpu", "cuda:sm_90", "npu")},
        **{"space": space, "attempt": attempt, "sweep": space.sweep("packed", rows=[1])},
        **{"result": result, "record": result.best, "history": result.history(), "chart": result.history().plot()},
        **{"comparison": race, "contender": race.contenders["mine"]},
        "explanation": ts.explain(work, "cuda:sm_90"),
        "npu explanation": ts.explain(work.replace(dtype="float16"), "npu"),
        "kernel": attempt.kernel(),
        "model": ts.compile(model("(float[3] x) => (float[3] y)", "y = Identity(x)")),
    }


def parameters(function):
    """Each one's name, kind and default. The default is None if it has none."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def commands(command=None, name="tilescout"):
    """For each command, its flags with their defaults, and its arguments by position."""
    command = command or typer.main.get_command(cli.app)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    found = {name: {f"argument {number}": repr(each.default) for number, each in enumerate(arguments)}}
    for option in (each for each in command.params if each not in arguments):
        found[name] |= dict.fromkeys(option.opts + option.secondary_opts, repr(option.default))
    for word, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{name} {word}")
    return found
