"""Schedule families for NPUs."""
