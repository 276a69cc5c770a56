"""An NPU's description, compiler, timing model and explanation."""
