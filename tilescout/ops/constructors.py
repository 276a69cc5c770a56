"""A function for each operator, which takes its fields as keywords. docs/workloads.md lists them."""

from typing import Any

from tilescout.ops import Attention, Conv2d, Conv2dTranspose, Matmul


def matmul(**fields: Any) -> Matmul:
    return Matmul.create(fields)


def conv2d(**fields: Any) -> Conv2d:
    return Conv2d.create(fields)


def conv2d_transpose(**fields: Any) -> Conv2dTranspose:
    return Conv2dTranspose.create(fields)


def attention(**fields: Any) -> Attention:
    return Attention.create(fields)
