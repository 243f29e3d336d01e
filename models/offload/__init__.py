"""Experts that live in host memory."""
