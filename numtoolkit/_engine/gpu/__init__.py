"""The passes compiled by XLA. Import these modules only after `load_jax()`."""
