"""Reference functions in PyTorch, each beside a NumPy kernel in which faults can be planted."""
