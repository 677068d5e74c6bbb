"""A test's own tolerance and expected values, held to the kernel's standard."""
