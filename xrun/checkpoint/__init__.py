"""Checkpoints in a folder or on the hub: their configs, and their tensors mapped from disk."""

from xrun.checkpoint.reader import Checkpoint, open_checkpoint
from xrun.checkpoint.shard import TensorInfo

__all__ = ["Checkpoint", "TensorInfo", "open_checkpoint"]
