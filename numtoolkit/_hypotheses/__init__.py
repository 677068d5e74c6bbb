"""What faults are written with: a sample of the failing output, and edits that several share."""
