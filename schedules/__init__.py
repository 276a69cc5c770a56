"""How to compute: a package for each kind of target, a file for each schedule family."""
