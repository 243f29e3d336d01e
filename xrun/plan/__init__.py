"""Decides every dtype, format and size of a run from the headers, before a weight is read."""

from xrun.plan.plan import Plan
from xrun.plan.planner import make_plan

__all__ = ["Plan", "make_plan"]
