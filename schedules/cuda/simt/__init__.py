"""Families for the ordinary cores of any GPU."""
