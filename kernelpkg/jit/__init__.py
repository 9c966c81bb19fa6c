"""Serving another tool's just-in-time compiles from kernelpkg's cache."""
