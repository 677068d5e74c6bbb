"""What a kernel should compute, as data: nodes, the ways to make them, and rewrites of them."""
