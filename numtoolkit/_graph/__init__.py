"""What a kernel should compute, as data: steps, formulas of steps, and programs of nodes."""
