"""Why an output is wrong. `investigate.py` shows the order of the work."""
