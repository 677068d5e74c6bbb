"""What the faults of programs are written with."""
