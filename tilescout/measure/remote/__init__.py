"""Measure on other machines: a Ray cluster, or a board through TVM's RPC."""
