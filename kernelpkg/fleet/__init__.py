"""What `record` and `run` do for a fleet: publish an APP, and tell operators of a start."""
