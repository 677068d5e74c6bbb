"""Run a formula over real tensors: in NumPy tiles on the host, or through JAX."""
