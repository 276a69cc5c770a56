"""The public interface: editors see it, `help()` describes it, and all that the first release had is still there."""

import ast
import inspect
import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import interface
import pytest
import tvm
from folders import FIXTURES, ROOT
from tvm.s_tir import meta_schedule

import tilescout as ts
from tilescout import deploy, metaschedule, relax

# Written from the release by the functions in interface.py, and never regenerated.
RELEASED = json.loads((FIXTURES / "interface_0.1.json").read_text())
# A line that must fail ends in mypy's code for the error.
SCRIPT = """
from typing import assert_type

import numpy as np

import tilescout as ts
from tilescout.deploy import Kernel, Model, load

work = ts.matmul(m=128, n=64, k=32, const_b=1, bias=True, act="gelu", dtype=np.float16)
image = ts.conv2d(n=1, ic=3, h=8, w=8, oc=4, kernel=3, stride=(2, 1), pad="same")
heads = ts.attention(batch=1, heads=4, q_len=1, kv_len=8, dim=8, kv_heads=None, mask="add")
assert_type((work.m, work.bias, work.dtype), tuple[int, bool, str])
assert_type((image.kernel, heads.kv_heads), tuple[tuple[int, int], int])
assert_type(ts.workload("matmul:m=1,n=1,k=1").flops, int)
assert_type(ts.workload([], name="own", constants=["w"]).flops, int)
ts.compare(work, {"own": ts.baseline(np.matmul, convert=np.asarray)})
ts.baseline("numpy")  # arg-type
assert_type(ts.target("cpu").threads, int)
assert_type(ts.tune(work, trials=4).best.family, str)
assert_type(ts.build(work).bind(b=np.ones(3)), Kernel)
assert_type(ts.compile("model.onnx", shapes={"batch": 1}), Model)
assert_type(ts.__version__, str)

load("kernel.tsk")(np.ones(3)).sum()
load("model.tsk")(ids=np.ones(3))["y"]
kernel: Kernel = load("kernel.tsk").bind(b=np.ones(3))
assert_type(list(load("model.tsk").inputs), list[str])


@ts.register
class Strips(ts.Family):
    name, op, target = "strips", "matmul", "cpu"

    def knobs(self, work, target):
        raise ts.ScheduleError("it declines.")


ts.tuen(work)  # attr-defined
ts.tune(work, trails=4)  # call-arg
ts.tune(work, trials="four")  # arg-type
ts.matmul(m=1, n=1, k=1, transb=True)  # call-arg
ts.matmul(m=1, n=1)  # call-arg
ts.matmul(m=1.5, n=1, k=1)  # arg-type
ts.conv2d_transpose(n=1, ic=3, h=8, w=8, oc=4, kernel=2.0)  # arg-type
ts.compile("model.onnx", check="no")  # arg-type
work.kernel  # attr-defined
load("kernel.tsk").bnid()  # attr-defined
"""


def test_type_checkers_are_shown_the_names_that_exist():
    [branch] = (each for each in ast.parse(Path(ts.__file__).read_text()).body if isinstance(each, ast.If))
    shown = {}
    exec(compile(ast.Module(branch.body, []), ts.__file__, "exec"), shown)
    public = {name: value for name, value in shown.items() if not name.startswith("_")}
    assert public == {name: getattr(ts, name) for name in ts.__all__}


def test_mypy_checks_a_users_script(tmp_path):
    pytest.importorskip("mypy")
    # As a wheel lays it out. On PYTHONPATH it counts as installed, so py.typed is needed.
    package = shutil.copytree(ROOT / "tilescout", tmp_path / "site" / "tilescout")
    for folder in ("schedules", "intrinsics"):
        shutil.copytree(ROOT / folder, package / folder)
    names = "".join(f"ts.{name}\n" for name in ts.__all__)
    (tmp_path / "script.py").write_text(SCRIPT + names)
    # The settings only spare it the analysis of large libraries.
    command = [sys.executable, "-m", "mypy", "--config-file", ROOT / "pyproject.toml", "--allow-untyped-defs"]
    environment = {"PYTHONPATH": str(package.parent)}
    output = subprocess.run([*command, "script.py"], capture_output=True, text=True, cwd=tmp_path, env=environment)
    lines = enumerate(SCRIPT.split("\n"), 1)
    expected = [(str(number), line.partition("# ")[2]) for number, line in lines if "# " in line]
    assert re.findall(r":(\d+): error: .*\[([\w-]+)\]$", output.stdout, re.MULTILINE) == expected, output


def test_a_constructor_keeps_the_errors_of_a_workloads_text():
    assert ts.matmul(m="8", n=8, k=8, bias="yes") == ts.workload("matmul:m=8,n=8,k=8,bias=1")
    assert pickle.loads(pickle.dumps(ts.matmul)) is ts.matmul
    with pytest.raises(ts.WorkloadError, match=r"no field transb.*trans_b"):
        ts.matmul(m=1, n=1, k=1, transb=1)
    with pytest.raises(ts.WorkloadError, match="needs a value for k"):
        ts.matmul(m=1, n=1)
    with pytest.raises(TypeError, match="keywords"):
        ts.matmul(1, 1, 1)


def still_accepts(function, released):
    """Released parameters keep their names, kinds, defaults and positions, and new ones are optional."""
    current = interface.parameters(function)
    positional = [each for each in released if "POSITIONAL" in each[1]]
    new = [each for each in current if each not in released]
    return (
        current[: len(positional)] == positional
        and all(each in current for each in released)
        and all(default is not None or kind.startswith("VAR_") for _, kind, default in new)
    )


def test_the_releases_names_and_parameters_remain():
    objects, broken = interface.public_objects(), []
    for label, attributes in RELEASED["objects"].items():
        for name, released in attributes.items():
            if not hasattr(objects[label], name):
                broken.append(f"{label}.{name} is gone")
            elif released is not None and not still_accepts(function := getattr(objects[label], name), released):
                broken.append(f"{label}.{name} took {released}, and takes {inspect.signature(function)}")
    assert not broken


def test_the_releases_commands_and_flags_remain():
    commands = interface.commands()
    for name, flags in RELEASED["commands"].items():
        assert flags.items() <= commands[name].items(), name


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("Builder", "Builder"),
        ("CostModel", "CostModel"),
        ("Database", "Database"),
        ("Runner", "Runner"),
        ("Space", "SpaceGenerator"),
        ("Strategy", "SearchStrategy"),
    ],
)
def test_each_adapter_is_a_documented_part_of_metaschedule(name, kind):
    part = getattr(metaschedule, name)
    assert name in metaschedule.__all__ and isinstance(part(), getattr(meta_schedule, kind))
    assert all(f"\n{each} : " in inspect.getdoc(part) for each in inspect.signature(part._cls).parameters)


def test_the_relax_adapter_is_a_documented_pass():
    assert relax.__all__ == ["ApplySchedules"] and isinstance(relax.ApplySchedules(), tvm.transform.ModulePass)
    parameters = list(inspect.signature(relax.ApplySchedules).parameters)
    assert parameters == ["target", "logs", "threads", "require", "fuse"]
    assert all(f"\n{each} : " in inspect.getdoc(relax.ApplySchedules) for each in parameters)


def public_functions():
    members = [getattr(module, name) for module in (ts, deploy, metaschedule) for name in module.__all__]
    for owner in (deploy.Kernel, deploy.Model):
        members += [getattr(owner, name) for name in ("__call__", "bind", "export") if hasattr(owner, name)]
    return list(filter(inspect.isfunction, members))


@pytest.mark.parametrize("function", public_functions(), ids=lambda function: function.__qualname__)
def test_help_documents_every_argument(function):
    summary, _, arguments = (inspect.getdoc(function) or "").partition("\nParameters\n----------\n")
    documented = re.findall(r"^\**(\w+).*\n    \S", arguments, re.MULTILINE)
    assert summary
    assert sorted(documented) == sorted(inspect.signature(function).parameters.keys() - {"self"})
