"""Number formats as data, exact rounding, and errors in ULPs."""
