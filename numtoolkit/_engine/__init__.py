"""Run a graph over real tensors, a tile at a time: in NumPy on the host, or through XLA."""
