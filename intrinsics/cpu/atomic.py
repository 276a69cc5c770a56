"""An atomic counter, for threads that take work from one queue. TensorIR has none for CPUs."""

from tvm import ir, tirx

from tilescout.ir.vectors import PrimExpr

# The instruction, for the attribute `pragma_import_llvm` around its uses.
FETCH_INCREMENT = ir.StringImm("""
define i64 @tilescout_fetch_increment(ptr %counter) {
  %before = atomicrmw add ptr %counter, i64 1 monotonic
  ret i64 %before
}
""")


def fetch_increment(address: PrimExpr) -> PrimExpr:
    """Add one to an int64 in memory, and give its value from before."""
    return tirx.call_extern("int64", "tilescout_fetch_increment", address)
