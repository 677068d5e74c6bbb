"""The public functions: they check their arguments, and hand the work on."""
