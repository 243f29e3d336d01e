"""The networks of a plan, built on a device with their weights still unread."""

from typing import NamedTuple

import torch

from xrun.checkpoint import Checkpoint, open_checkpoint
from xrun.models.decoder import Decoder
from xrun.models.drafters.dflash import DFlash
from xrun.models.families import build_drafter, build_model
from xrun.plan.plan import Plan
from xrun.progress import Progress, silent
from xrun.quant.loader import Loader
from xrun.quant.shard import Shard


class Models(NamedTuple):
    target: Decoder
    drafter: Decoder | DFlash | None  # if it has a checkpoint of its own
    loaders: list[Loader]  # in the same order


def open_drafter(plan: Plan, progress: Progress = silent) -> Checkpoint | None:
    if not (plan.speculation and plan.speculation.model):
        return None
    return open_checkpoint(plan.speculation.model, plan.speculation.revision, progress)


def build_models(
    plan: Plan,
    target: Checkpoint,
    drafter: Checkpoint | None,
    device: torch.device,
    rank: int = 0,
    host: torch.device | None = None,
) -> Models:
    loaders = [Loader(target, plan.policy, device, Shard(rank, plan.tensor_parallel_size), host)]
    if not (drafter and plan.speculation):
        return Models(build_model(loaders[0]), None, loaders)
    policy = plan.speculation.policy(plan.dtype)
    loaders.append(Loader(drafter, policy, device, Shard(rank, plan.tensor_parallel_size)))
    return Models(build_model(loaders[0]), build_drafter(loaders[1]), loaders)
