"""A module's sources as they are on this machine: finding, hashing and comparing them."""
