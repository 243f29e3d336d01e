"""Steps several models through the same windows together, so that no logits are kept."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from statistics import median
from time import perf_counter

import numpy as np
import torch

from xrun.api import LLM
from xrun.engine.request import Request
from xrun.errors import Message, ModelError, RunError, UsageError
from xrun.evaluate.scores import Logits, Scores, log_softmax
from xrun.options import EngineOptions
from xrun.progress import Advance
from xrun.sampling import Sampling
from xrun.sizes import format_size

_TIMED_STEPS = 34


def for_windows(options: EngineOptions, window: int) -> EngineOptions:
    """One slot of one window is all the cache that scoring uses."""
    if window < 2:
        raise UsageError(f"--window must be at least 2 tokens, not {window}.")
    if options.max_model_len is not None and options.max_model_len < window:
        raise UsageError(
            f"--window {window} is longer than --max-model-len {options.max_model_len}. "
            "Shorten the window, or leave --max-model-len out."
        )
    return replace(
        options,
        max_model_len=window,
        max_num_seqs=1,
        mtp=0,
        draft=None,
        speculative_config=None,
        enable_prefix_caching=False,
    )


def check_together(models: Sequence[LLM]) -> None:
    """Refuse, before any weight is read, models that cannot be compared or held at once."""
    first = models[0]
    for other in models[1:]:
        if other.checkpoint.path != first.checkpoint.path and (
            other.tokenizer.transformers.get_vocab() != first.tokenizer.transformers.get_vocab()
        ):
            raise UsageError(
                f"{first.plan.model} and {other.plan.model} have different vocabularies, so their "
                "predictions cannot be compared.\nRun xrun eval on each alone."
            )
    for device in {model.plan.device for model in models}:
        sums = [model.plan.memory for model in models if model.plan.device == device]
        total, available = sum(each.total for each in sums), max(each.available for each in sums)
        if total > available:
            raise ModelError(
                f"The {len(sums)} models need {format_size(total)} together, and {device} has "
                f"{format_size(available)}.\nCompare fewer at once, or give one of them another "
                "device, as in --against unquantized,device=cpu."
            )


def score(
    models: Sequence[LLM], windows: Iterable[Sequence[int]], advance: Advance = lambda count: None
) -> list[Scores]:
    """Each model's scores, with the first as the reference of the others.

    A window starts from an empty context, and every token but its first is scored.
    """
    for model in models:
        model.load_weights()
    scores = [Scores() for _ in models]
    with _sparing_threads(models):
        for window in windows:
            predictions = [_predict(model, window[:-1]) for model in models]
            for target, reference, *others in zip(window[1:], *predictions, strict=True):
                scores[0].add(reference, target)
                for each, row in zip(scores[1:], others, strict=True):
                    each.add(row, target)
                    each.compare(row, reference)
                advance(1)
    for model, each in zip(models, scores, strict=True):
        if not math.isfinite(each.perplexity + each.kl_divergence):
            raise _not_finite(model)
    return scores


def decoding_speeds(models: Sequence[LLM], token: int) -> list[float | None]:
    """Tokens a second after `token`, from the median step. The models take turns."""
    steps = min(_TIMED_STEPS, models[0].plan.max_model_len - 1)
    request = Request(prompt=(token,), max_tokens=steps, sampling=Sampling(temperature=0))
    times = [list[float]() for _ in models]
    for model in models:
        model.engine.add(request)
    with _sparing_threads(models):
        for _, (model, own) in product(range(steps), zip(models, times, strict=True)):
            began = perf_counter()
            model.engine.step()
            own.append(perf_counter() - began)
    # The first step reads the prompt, and the second is recorded.
    return [round(1 / median(own[2:]), 2) if own[2:] else None for own in times]


def _predict(model: LLM, tokens: Sequence[int]) -> Iterator[Logits]:
    for chunk in model.engine.logits(tokens):
        logits = chunk.numpy()
        if not np.isfinite(logits).all():
            raise _not_finite(model)
        yield from map(log_softmax, logits)


def _not_finite(model: LLM) -> RunError:
    return RunError(Message("{name}: {why}", name=model.plan.model, why=model.plan.not_finite()))


@contextmanager
def _sparing_threads(models: Sequence[LLM]) -> Iterator[None]:
    """After torch copies the logits its threads spin, on the cores that the kernels need."""
    threads = torch.get_num_threads()
    if all(model.plan.backend == "sycl" for model in models):
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
