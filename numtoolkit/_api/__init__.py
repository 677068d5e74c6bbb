"""The front door: public functions, and results that can display and save themselves."""
