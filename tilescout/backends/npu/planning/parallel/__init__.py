"""A model on several chips: data, tensor and pipeline parallelism, and the search among them."""
