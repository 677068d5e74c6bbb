"""The ways to read a graph. Each runs unchanged on NumPy and on `jax.numpy`.

`Values` gives the true values. `Bound` and `Variance` also give how far from them a correct kernel
may be. `Emulation` gives the very bits of a kernel with the nodes' numerics.
"""
