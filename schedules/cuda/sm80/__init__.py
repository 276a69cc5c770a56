"""Families on mma, for sm_80 and later."""
