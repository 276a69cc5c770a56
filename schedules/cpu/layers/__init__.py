"""The layers of a model that are more than a pass over memory, and have one schedule each."""
