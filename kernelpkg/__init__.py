"""A package manager for GPU kernels."""

from kernelpkg.adapters.flashinfer import serve_flashinfer
from kernelpkg.errors import KernelpkgError
from kernelpkg.runtime.agree import agree
from kernelpkg.runtime.module import Module, get
from kernelpkg.runtime.switch import Switch, switch

__all__ = ["KernelpkgError", "Module", "Switch", "agree", "get", "serve_flashinfer", "switch"]
__version__ = "0.1.0"
