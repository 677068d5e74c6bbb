"""Locate the faults of a PyTorch model."""
