"""Reading and writing TensorIR, for every kind of target."""
