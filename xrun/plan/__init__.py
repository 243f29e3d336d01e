"""Decides a run's dtypes, weight formats and sizes from checkpoint headers, reading no weights."""

from xrun.plan.plan import Plan
from xrun.plan.planner import make_plan

__all__ = ["Plan", "make_plan"]
