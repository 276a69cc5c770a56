"""A CPU's instructions, which LLVM maps to x86 and Arm."""
