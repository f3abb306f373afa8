"""Schedules and their stages."""

from kernelgen._language.schedule.schedule import Schedule, create_schedule
from kernelgen._language.schedule.schedule import inline_injective as AutoInlineInjective
from kernelgen._language.schedule.stage import Stage

__all__ = ["AutoInlineInjective", "Schedule", "Stage", "create_schedule"]
