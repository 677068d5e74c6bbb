"""A case: an op, its inputs and a kernel's output, checked and ready for the engine."""
