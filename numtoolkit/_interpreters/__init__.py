"""The arithmetics that give a formula meaning.

`Budget` gives the reference and how far a correct kernel may be from it. `Modelled` gives what a
kernel with stated roundings would output. Both run unchanged on NumPy and on `jax.numpy`.
"""
