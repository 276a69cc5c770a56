"""A CPU model or kernel as a C library, which needs neither Python nor TVM."""
