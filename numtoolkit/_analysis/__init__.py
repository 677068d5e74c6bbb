"""Everything that is computed about a case. Results are frozen data; nothing here draws."""
