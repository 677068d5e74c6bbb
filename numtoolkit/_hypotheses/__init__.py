"""What faults are written with: their view of a problem, and changes that several share."""
