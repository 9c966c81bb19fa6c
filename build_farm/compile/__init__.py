"""The work that runs a compiler: on this machine, or on a node of a cluster."""
