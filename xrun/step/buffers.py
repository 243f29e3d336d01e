"""The cache, buffers and sampling ops that the target's pass and the drafter's passes share."""

from typing import NamedTuple

import torch
from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.layouts.operand import divide_up
from xrun.kernels.ops import logprobs
from xrun.kernels.ops.sample import BIASES_WORDS, SETTINGS_WORDS, Split
from xrun.kernels.runtime.buffers import StepBuffers
from xrun.kernels.runtime.group import Group
from xrun.kernels.runtime.memory import Arena, Workspace
from xrun.models.cache import Cache
from xrun.models.cache_config import CacheConfig
from xrun.models.decoder import Decoder
from xrun.models.drafters.dflash import DFlash
from xrun.models.step import Step
from xrun.quant.loader import Loader
from xrun.step.shapes import Limits


class Models(NamedTuple):
    target: Decoder
    drafter: Decoder | DFlash | None  # None for MTP, whose head is a part of `target`.
    loaders: list[Loader]  # the target's, then the drafter's


class StepMemory:
    def __init__(
        self, models: Models, limits: Limits, cache: CacheConfig, workspace: Workspace, group: Group
    ) -> None:
        self.model = model = models.target
        self.limits, self.workspace, self.group = limits, workspace, group
        self.widest = limits.drafts + 1  # the most rows of a decode span
        slots, sampled, rows = limits.slots, limits.sampled, limits.rows + limits.chunk
        device = workspace.device

        self.arena = arena = Arena(device)
        self.cache = Cache(cache, arena, slots=slots, context=limits.context, drafts=limits.drafts)
        self.cache.add_layers(model.stateful, models.drafter.stateful if models.drafter else ())
        self.settings = arena((slots, SETTINGS_WORDS), torch.int32)
        self.biases = arena((slots, BIASES_WORDS), torch.int32)
        self.histories = arena((slots, limits.context), torch.int32)
        self.masks = arena((sampled, divide_up(model.vocabulary, 32)), torch.int32)

        inputs = {
            "spans": (slots, 4),  # slot, start, rows, first row
            "drafting": (slots, 4),  # the argument of `ops.Accept`
            "each": (slots,),  # 0, 1, 2...
            "filters": (2,),  # whether any row uses top-k, and top-p
            "owners": (rows,),  # each row's span
            "tokens": (rows,),
            "positions": (rows, model.axes),
            "next_positions": (rows, model.axes),  # of the token after each row
            # A step with a prefill samples only some rows. These four describe that subset.
            "sampled_rows": (sampled,),
            "sampled_spans": (slots, 4),
            "sampled_owners": (sampled,),
            "sampled_tokens": (sampled,),
            "masked": (sampled,),  # whether the row has a grammar's mask
            "greedy": (sampled,),  # whether the row is greedy, whatever its slot's temperature
            "logprobs": (sampled,),  # how many top tokens to find; -1 to skip the row
            "candidates": (sampled,),  # the same for DFlash's selector
        }
        self.inputs = StepBuffers(device, inputs)
        self.inputs.host["each"][:] = range(slots)
        self.outputs = StepBuffers(
            device, {"samples": (sampled,), "drafts": (slots * self.widest,)}
        )
        # Log-probabilities have buffers of their own, so that other steps do not copy them.
        top = (group.size, logprobs.WIDTH)
        self.top = StepBuffers(device, {"logits": (sampled, *top)})
        per_row = dict.fromkeys(("rows", "tokens", "logprobs"), (limits.chunk,))
        self.prompt_logprobs = StepBuffers(device, per_row | {"logits": (limits.chunk, *top)})

    def compute_logprobs(
        self, step: Step, logits: Tensor, tokens: Tensor, wanted: Tensor, out: Tensor
    ) -> None:
        """Write to `out` what `read_logprobs` needs for `tokens` and the `wanted` top tokens."""
        top = ops.TopLogits(
            logits=logits,
            wanted=wanted,
            samples=tokens,
            first_token=self.model.own_tokens.start,
            rank=self.group.rank,
            out=out[: len(logits)].view(torch.float32),
        )
        step.run(top)
        step.summed(top.out)

    def sample(
        self, step: Step, logits: Tensor, out: Tensor, drafter: Decoder | None = None
    ) -> None:
        """To sample drafts, pass as `drafter` the model whose output head gave the logits."""
        model = drafter or self.model
        split = Split(self.group, model.own_tokens.start, self.inputs.host["filters"])
        step.run(
            ops.Sample(
                logits=logits,
                vocabulary=max(model.vocabulary, self.model.vocabulary),
                spans=step.spans,
                tokens=step.tokens,
                settings=self.settings,
                biases=self.biases,
                histories=self.histories,
                samples=out,
                masked=None if drafter else self.inputs.device["masked"],
                greedy=None if drafter else self.inputs.device["greedy"],
                masks=self.masks,
                split=split if self.group.size > 1 else None,
            )
        )
