"""What `record` and `run` do inside each Python process of their command."""
