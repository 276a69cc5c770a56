"""Steer round LLVM's own wrong code.

On AVX-512, LLVM 22 turns a masked store of one lane into a plain one. If the value was being narrowed, as to bfloat16
or int8, it stores all the bytes of the wide value, and so overwrites the neighbours. LLVM's pull request 179853 has the
fix.
"""

import re
from typing import Any

import tvm

_MASKED_STORE = re.compile(r"@llvm\.masked\.store\.v\d+i\d+\.p0\(.* x i1> <(i1 .*)>\)")
# The shortest piece into which LLVM may split a vector.
_PIECE = 4


def build(module: Any, target: Any, pipeline: str = "default") -> Any:
    """`tirx.build`. Masked stores come from LLVM's loop vectoriser, so a program that is at risk does without it."""
    built = tvm.tirx.build(module, target, pipeline=pipeline)
    if not tvm.target.codegen.target_has_features("avx512f", target) or not _stores_one_lane(built):
        return built
    cautious = tvm.target.Target(dict(target.export()) | {"cl-opt": ["-vectorize-loops=0"]})
    return tvm.tirx.build(module, cautious, pipeline=pipeline)


def _stores_one_lane(built: Any) -> bool:
    masks = (mask.split(", ") for mask in _MASKED_STORE.findall(built.inspect_source("ll")))
    pieces = (mask[start : start + _PIECE] for mask in masks for start in range(0, len(mask), _PIECE))
    return any(piece.count("i1 true") == 1 for piece in pieces)
