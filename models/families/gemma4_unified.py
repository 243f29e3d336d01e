"""Gemma 4 12B. Its text model is Gemma 4's."""

from xrun.models.families.gemma4 import build

__all__ = ["build"]
