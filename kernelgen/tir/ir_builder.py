"""Writing a kernel as statements, for `te.extern`."""

from kernelgen._language.tensor.builder import IRBuilder, create

__all__ = ["IRBuilder", "create"]
