"""Searches for faster schedules, and keeps only those that it has seen to be right. Needs the extra `tune`."""

from kernelgen.tune._result import KernelResult, Result, Trial
from kernelgen.tune._template import Config, Template, template
from kernelgen.tune._tune import tune

__all__ = ["Config", "KernelResult", "Result", "Template", "Trial", "template", "tune"]
