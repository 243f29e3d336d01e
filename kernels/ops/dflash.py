"""What DFlash2 adds to DFlash: convolutions within a block, and a path through its candidates."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.layouts.operand import Operand
from xrun.kernels.layouts.packed import FLOAT_NAMES, FLOATS
from xrun.kernels.op import Cases, Launch, Op, Work
from xrun.kernels.ops.logprobs import WIDTH
from xrun.kernels.ops.sample import SETTINGS, encode_settings, gumbel_noise
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.selfcheck.case_builder import CaseBuilder
from xrun.sampling import MOST_BIASES, MOST_LOGPROBS, NOT_FINITE, Sampling


@dataclass(frozen=True, kw_only=True)
class DynamicConvolve(Op):
    """A causal convolution within each block. A row adds its own term to each group's weights."""

    x: Tensor  # [blocks × block, width]
    base: Tensor  # [taps, width]
    dynamic: Tensor  # [rows, taps × groups]
    block: int
    out: Operand

    def reference(self) -> None:
        (taps, width), x = self.base.shape, self.x.unflatten(0, (-1, self.block))
        own = self.dynamic.unflatten(1, (taps, -1))
        weights = self.base + own.repeat_interleave(width // own.shape[2], 2)
        earlier = [F.pad(x, (0, 0, tap, 0))[:, : self.block].flatten(0, 1) for tap in range(taps)]
        self.out.write((weights * torch.stack(earlier, 1)).sum(1))

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        taps, width = self.base.shape
        sizes = {"stride": self.x.stride(0), "dynamic_stride": self.dynamic.stride(0)}
        sizes |= {"taps": taps, "width": width, "groups": self.dynamic.shape[1] // taps}
        yield Launch(config.kernel("dynamic_convolve"), len(self.x), vars(self) | sizes)

    @classmethod
    def case(cls, build: CaseBuilder) -> Self:
        return cls(
            x=build.normal(10, 192)[:, :160],
            base=build.normal(3, 160),
            dynamic=build.normal(10, 64)[:, 4 : 4 + 3 * 20],
            block=5,
            out=build.output_operand(10, 160, rounded=True),
        )


@dataclass(frozen=True, kw_only=True)
class SelectPath(Op):
    """Picks each row's token among its likeliest, by its logit and by how well it follows the
    token before. The noise is the sampler's, so that a draft agrees with the target's choice."""

    candidates: Tensor  # [rows, ranks, WIDTH], from TopLogits
    count: int  # of candidates
    hidden: Tensor  # [rows, the codebooks' width]
    gain: float  # of `hidden`
    predecessors: Tensor  # [vocabulary, width], in any float type
    successors: Tensor
    spans: Tensor  # int32 [spans, 4]
    anchors: Tensor  # int32 [spans]: the token before each
    settings: Tensor  # as in Sample
    samples: Tensor  # out: int32 [rows]

    def reference(self) -> None:
        found = self.candidates[..., 3:].unflatten(2, (2, -1))[..., : self.count].transpose(1, 2)
        for (slot, start, count, first), token in zip(
            self.spans.tolist(), self.anchors.tolist(), strict=True
        ):
            settings = self.settings[slot].cpu().numpy().view(SETTINGS)[0]
            for position, row in enumerate(range(first, first + count), start + 1):
                logits, numbers = found[row].flatten(1)
                logits, best = logits.where(numbers > 0, -torch.inf).topk(self.count)
                tokens = numbers[best].long() - 1
                query = self.predecessors[max(token, 0)] * self.hidden[row] * self.gain
                scores = logits + self.successors[tokens].float() @ query
                if temperature := float(settings["temperature"]):
                    noise = gumbel_noise(int(settings["seed"]), position, len(self.successors))
                    scores = scores / temperature + noise.to(scores.device)[tokens]
                token = int(tokens[scores.argmax()]) if scores.max().isfinite() else NOT_FINITE
                self.samples[row] = token

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        kernel = config.kernel(
            "select_path",
            Code=FLOAT_NAMES[self.successors.dtype],
            kMost=MOST_LOGPROBS,
            kMostBiases=MOST_BIASES,
        )
        sizes = {"ranks": self.candidates.shape[1], "width": self.successors.shape[1]}
        yield Launch(
            kernel, len(self.spans), vars(self) | sizes | {"stride": self.hidden.stride(0)}
        )

    @classmethod
    def case(cls, build: CaseBuilder, kind: str, ranks: int = 2) -> Self:
        spans, count = build.spans([(9, 15), (4, 0), (30, 4)]), 7
        candidates = build.normal(spans.rows, ranks, WIDTH)
        numbers = build.permutation(spans.rows * ranks * count).view(spans.rows, ranks, count) + 1
        candidates[..., 3 + MOST_LOGPROBS :][..., :count] = numbers
        books = (build.hold(build.normal(numbers.numel(), 48).to(FLOATS[kind])) for _ in range(2))
        settings = [encode_settings(Sampling(temperature=x), 3, 2**40 + 7) for x in (0, 1, 4)]
        return cls(
            candidates=candidates,
            count=count,
            hidden=build.normal(spans.rows, 64)[:, :48],
            gain=0.25,
            predecessors=next(books),
            successors=next(books),
            spans=spans.table,
            anchors=build.integers(0, 99, 3),
            settings=build.hold(torch.from_numpy(np.stack(settings))),
            samples=build.integer_output(spans.rows),
        )

    def cases(self, config: KernelConfig) -> Cases:
        yield partial(self.case, kind=FLOAT_NAMES[self.successors.dtype])

    @classmethod
    def all_cases(cls) -> Cases:
        yield partial(cls.case, kind="bfloat16", ranks=1)
        yield partial(cls.case, kind="float32")
