"""The CPU's target, compiler, runner and explanation."""
