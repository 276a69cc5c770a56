"""Check and explain whole models."""
