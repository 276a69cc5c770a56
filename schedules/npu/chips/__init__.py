"""Families for several chips: collectives, and workloads in shards."""
