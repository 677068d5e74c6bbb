"""The main pass, compiled for a GPU. Import these modules only after `load_jax()`."""
