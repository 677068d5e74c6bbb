"""How far an output is from right: the check, and the spread of its errors. Nothing here draws."""
