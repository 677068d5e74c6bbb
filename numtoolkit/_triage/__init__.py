"""Investigate a whole folder of saved cases, and index the findings by op and cause."""
