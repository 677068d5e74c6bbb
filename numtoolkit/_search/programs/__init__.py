"""The search for the cause of a function's failure."""
