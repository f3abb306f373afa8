"""Jitted functions as PyTorch operators."""

from kernelgen.torch._custom_op import custom_op

__all__ = ["custom_op"]
