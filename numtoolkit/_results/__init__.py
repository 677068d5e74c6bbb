"""One class for each result. They hold data, and import the drawing code only when shown."""
