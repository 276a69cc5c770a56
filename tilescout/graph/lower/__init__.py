"""From a graph to machine code and a plan."""
