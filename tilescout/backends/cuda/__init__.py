"""A GPU's target, compiler, runner and explanation."""
