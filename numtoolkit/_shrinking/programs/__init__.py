"""What is particular to shrinking a function: its axes are not given, and must be worked out."""
