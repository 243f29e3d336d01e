"""Benchmarks, each run as `python -m benchmarks.NAME`. turns.py is the runner that they share.

They take tiny checkpoints and real models' sizes from tests/support, and nothing else from tests/.
"""
