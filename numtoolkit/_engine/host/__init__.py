"""The passes in NumPy tiles."""
