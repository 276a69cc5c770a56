"""Choosing schedules: by searching, or from what the log already knows."""
