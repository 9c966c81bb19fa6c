"""A package manager for GPU kernels."""

__version__ = "0.1.0"
