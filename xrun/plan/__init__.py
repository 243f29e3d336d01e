"""One frozen plan, made from options, config, headers and device before any weight is read."""

from xrun.plan.plan import Memory, Plan
from xrun.plan.planner import make_plan

__all__ = ["Memory", "Plan", "make_plan"]
