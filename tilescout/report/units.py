"""Figures as people read them."""


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = next(((scale, unit) for scale, unit in ((1, "s"), (1e-3, "ms")) if seconds >= scale), (1e-6, "us"))
    return f"{_three_figures(seconds / scale)} {unit}"


def size(count: float | None) -> str:
    if count is None:
        return "-"
    steps = ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"))
    return next(
        (f"{_three_figures(count / scale)} {unit}" for scale, unit in steps if count >= scale), f"{count:.0f} B"
    )


def energy(joules: float | None) -> str:
    if joules is None:
        return "-"
    scale, unit = next(((scale, unit) for scale, unit in ((1, "J"), (1e-3, "mJ")) if joules >= scale), (1e-6, "uJ"))
    return f"{_three_figures(joules / scale)} {unit}"


def rate(flops: int, seconds: float | None) -> str:
    giga = flops / seconds / 1e9 if seconds else 0.0
    return f"{_three_figures(giga / 1000)} TFLOP/s" if giga >= 10_000 else f"{_three_figures(giga)} GFLOP/s"


def speed(flops: int, seconds: float | None, modelled: bool) -> str:
    return f"{duration(seconds)}, {rate(flops, seconds)}" + " (modelled)" * modelled


def _three_figures(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
