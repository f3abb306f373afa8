"""Hands parts of a model to a vendor's library, through a plug-in."""

from kernelgen.graph._offload.partition import partition_for, partitions
from kernelgen.graph._offload.plugins import Pattern, Plugin, memory_of, queue_of, register

__all__ = ["Pattern", "Plugin", "memory_of", "partition_for", "partitions", "queue_of", "register"]
