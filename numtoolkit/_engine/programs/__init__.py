"""Run a program in tiles, on the CPU or through JAX on a GPU."""
