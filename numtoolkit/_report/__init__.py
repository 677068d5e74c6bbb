"""Results as HTML, Markdown and JSON: in a notebook's output, or in a file to share."""
