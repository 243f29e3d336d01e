"""What the target's step and a drafter's stages share: the cache, the buffers, and sampling."""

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
from xrun.models.decoder import Decoder
from xrun.models.offload.host_experts import HostExperts
from xrun.models.step import Step
from xrun.plan.models import Models
from xrun.plan.plan import Plan


class StepMemory:
    def __init__(self, plan: Plan, models: Models, workspace: Workspace, group: Group) -> None:
        self.model, self.cache_config, self.sizes = (
            models.target,
            plan.cache_config,
            plan.step_sizes,
        )
        self.workspace, self.group = workspace, group
        model, cache_config = self.model, self.cache_config
        slots, self.widest = cache_config.slots, cache_config.drafts + 1
        sampled, rows = self.sizes.sampled, self.sizes.rows + cache_config.chunk
        self.arena = Arena(workspace.device)
        unsaved = models.drafter.stateful if models.drafter else ()
        self.cache = Cache(model.stateful, cache_config, self.arena, unsaved)
        self.host = None
        if plan.host_weights:
            own = Workspace(models.loaders[0].host_arena.device, workspace.rounds, workspace.dtype)
            cached = plan.host_weights.cached_experts
            self.host = HostExperts(model.host_experts, cached, self.sizes.rows, self.arena, own)
        self.settings = self.arena((slots, SETTINGS_WORDS), torch.int32)
        self.biases = self.arena((slots, BIASES_WORDS), torch.int32)
        self.histories = self.arena((slots, cache_config.context), torch.int32)
        self.masks = self.arena((sampled, divide_up(model.vocabulary, 32)), torch.int32)
        self.inputs = StepBuffers(
            workspace.device,
            {
                "spans": (slots, 4),
                "drafting": (slots, 4),  # as Accept takes it
                "each": (slots,),  # 0, 1, 2...
                "filters": (2,),  # whether any row uses top-k; top-p
                "owners": (rows,),
                "tokens": (rows,),
                "positions": (rows, model.axes),
                "next_positions": (rows, model.axes),  # of the token after each row
                # The same of the rows that are sampled, unless all are.
                "sampled_rows": (sampled,),
                "sampled_spans": (slots, 4),
                "sampled_owners": (sampled,),
                "sampled_tokens": (sampled,),
                "masked": (sampled,),  # whether the row has a mask
                "greedy": (sampled,),  # whether it is greedy, whatever its slot's settings
                "logprobs": (sampled,),  # as TopLogits takes it
                "candidates": (sampled,),  # the same, for a drafter
            },
        )
        self.inputs.host["each"][:] = range(slots)
        self.outputs = StepBuffers(
            workspace.device, {"samples": (sampled,), "drafts": (slots * self.widest,)}
        )
        found = (group.size, logprobs.WIDTH)
        self.top = StepBuffers(workspace.device, {"logits": (sampled, *found)})
        # Apart from the others, since few steps have to send them.
        self.prompt_logprobs = StepBuffers(
            workspace.device,
            dict.fromkeys(("rows", "tokens", "logprobs"), (cache_config.chunk,))
            | {"logits": (cache_config.chunk, *found)},
        )

    def compute_logprobs(
        self, step: Step, logits: Tensor, tokens: Tensor, wanted: Tensor, out: Tensor
    ) -> None:
        """Find what the log-probabilities of these tokens need."""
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
        """`drafter` is the model whose head gave the logits, if they are for drafts."""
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
