"""The deploy install: the part of the package that loads .tsk files, with TVM's runtime library and not its compiler.

It has the full install's name, so pip replaces one with the other and they never share files.
"""

import importlib.metadata
import re
import runpy
import shutil
import sysconfig
import tempfile
import tomllib
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

PROJECT = tomllib.loads(Path("../pyproject.toml").read_text())
PACKAGES = re.compile(r"tilescout(\.ir|\.deploy.*)?")
# Kernels call the runtime for scratch memory and barriers, and apache-tvm-ffi has neither.
FROM_TVM = ("libtvm_runtime.*", "LICENSE")


def requirements(*names: str) -> list[str]:
    return [each for each in PROJECT["project"]["dependencies"] if re.split("[<=>]", each)[0] in names]


class WithRuntime(build_py):
    def run(self) -> None:
        super().run()
        folder = Path(self.build_lib, "tilescout", "deploy", "cpu", "lib")
        folder.mkdir()
        for file in importlib.metadata.distribution("apache-tvm").files or ():
            if any(map(file.match, FROM_TVM)):
                shutil.copy(file.locate(), folder)


# A build folder that lasted would keep files that the source has lost.
with tempfile.TemporaryDirectory() as build:
    setup(
        name=PROJECT["project"]["name"],
        version=runpy.run_path("../tilescout/version.py")["VERSION"] + "+deploy",
        description="Load and run tilescout's .tsk files",
        license_expression=PROJECT["project"]["license"],
        python_requires=PROJECT["project"]["requires-python"],
        setup_requires=requirements("apache-tvm"),
        install_requires=requirements("apache-tvm-ffi", "ml_dtypes", "numpy"),
        packages=list(filter(PACKAGES.fullmatch, PROJECT["tool"]["setuptools"]["packages"])),
        package_dir={"tilescout": "../tilescout"},
        package_data={"tilescout": ["py.typed"]},
        cmdclass={"build_py": WithRuntime},
        options={"build": {"build_base": build}, "bdist_wheel": {"plat_name": sysconfig.get_platform()}},
    )
