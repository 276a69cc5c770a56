"""Linux's calls that tell and choose where a thread runs."""

from tvm import tirx

from tilescout.intrinsics.vector import Expression

# The size of the C library's cpu_set_t: 1,024 CPUs.
MASK_BYTES = 128


def current_cpu() -> Expression:
    """A few nanoseconds: it needs no system call."""
    return tirx.call_extern("int32", "sched_getcpu")


def read_process_mask(address: Expression) -> Expression:
    process = tirx.call_extern("int32", "getpid")
    return tirx.call_extern("int32", "sched_getaffinity", process, tirx.const(MASK_BYTES, "int64"), address)


def set_thread_mask(address: Expression) -> Expression:
    """Changes nothing if the mask is empty."""
    return tirx.call_extern("int32", "sched_setaffinity", 0, tirx.const(MASK_BYTES, "int64"), address)
