"""The record format and the store."""
