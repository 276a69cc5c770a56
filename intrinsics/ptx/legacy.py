"""The conversions that arrived with sm_80, spelt out for the GPUs before it."""

import re

_HALF = "cvt.rn.f16.f32 {0}, {1};"
# To nearest even, by adding just under half a unit and the lowest kept bit. That could carry a NaN into its sign.
_BRAIN = (
    "{{ .reg .b32 bits, odd; .reg .pred unordered; mov.b32 bits, {1}; bfe.u32 odd, bits, 16, 1; "
    "add.u32 bits, bits, odd; add.u32 bits, bits, 0x7FFF; shr.u32 bits, bits, 16; setp.nan.f32 unordered, {1}, {1}; "
    "selp.b32 bits, 0x7FC0, bits, unordered; cvt.u16.u32 {0}, bits; }}"
)


def before_sm_80(source: str) -> str:
    """Generated CUDA with those instructions replaced."""

    def pair(found: re.Match[str]) -> str:
        one = _BRAIN if found[1] else _HALF
        halves = f"{one.format('high', found[3])} {one.format('low', found[4])}"
        return f"{{ .reg .b16 low, high; {halves} mov.b32 {found[2]}, {{low, high}}; }}"

    source = re.sub(r"cvt\.rn\.(b?)f16x2\.f32 (%\d+), (%\d+), (%\d+);", pair, source)
    return re.sub(r"cvt\.rn\.bf16\.f32 (%\d+), (%\d+);", lambda found: _BRAIN.format(*found.groups()), source)
