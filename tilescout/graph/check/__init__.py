"""Check a compiled model against its unoptimised graph."""
