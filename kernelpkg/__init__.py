"""A package manager for GPU kernels."""

from kernelpkg.errors import KernelpkgError
from kernelpkg.runtime.module import Module, get

__all__ = ["KernelpkgError", "Module", "get"]
__version__ = "0.1.0"
