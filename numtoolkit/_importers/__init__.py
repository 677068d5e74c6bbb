"""Turn a PyTorch, JAX or NumPy function, or an ONNX graph, into a program."""
