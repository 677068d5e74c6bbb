"""The faults, one file each. A fault changes a step, and names no op."""
