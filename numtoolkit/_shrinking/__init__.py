"""Shrink a failing case. One object judges every candidate, and the passes only suggest them."""
