"""Qwen3.8-Flash-Next, which came first with Qwen4's design."""

from xrun.models.families.qwen4_moe import build

__all__ = ["build"]
