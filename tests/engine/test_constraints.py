"""Masks and log-probabilities, with drafts and over ranks."""

import numpy as np
import pytest
import torch

from tests.support.drive import finish, full_but, request, start, tokens_of
from tests.support.oracle import reference_logits
from tests.support.tiny_configs import VOCAB_SIZE


class NoSevenths:
    """At two positions in three, bans the tokens that equal the position modulo 7."""

    def __init__(self):
        self.count = 0

    @staticmethod
    def allowed(position):
        return (np.arange(VOCAB_SIZE) % 7 != position % 7) | (position % 3 == 0)

    def is_ready(self):
        return True

    def masks(self, drafts):
        masks = []
        for position, draft in enumerate([*drafts, None], self.count):
            allowed = self.allowed(position)
            bits = np.packbits(np.pad(allowed, (0, -VOCAB_SIZE % 32)), bitorder="little")
            masks.append(None if allowed.all() else bits.view(np.int32))
            if draft is None or not allowed[draft]:
                return masks
        return masks

    def advance(self, tokens):
        self.count += len(tokens)


class Slow(NoSevenths):
    """Its masks are ready at one asking in four."""

    asked = 0

    def is_ready(self):
        self.asked += 1
        return self.asked % 4 == 0


@pytest.mark.parametrize("mtp", [0, 3])
def test_an_answer_whose_mask_is_late_sits_out_and_is_the_same(trained, mtp):
    engine, prompt = start(trained.folder, backend="torch", mtp=mtp), trained.passage[:20]
    slow, usual = (engine.add(request(prompt, 16, constraint=x())) for x in (Slow, NoSevenths))
    updates = finish(engine)
    assert tokens_of(updates[slow]) == tokens_of(updates[usual])
    again = engine.add(request(prompt, 16, constraint=(late := Slow())))
    assert tokens_of(finish(engine)[again]) == tokens_of(updates[usual])
    assert late.asked >= 16  # Four steps at least, each after three that it sat out.


@pytest.mark.parametrize(
    "options",
    full_but(
        [{"mtp": 3}], [{"mtp": 0}, {"mtp": 3}, {"backend": "torch"}, {"tensor_parallel_size": 2}]
    ),
    ids=str,
)
def test_the_best_allowed_token_is_chosen_and_scored(trained, options):
    engine, prompt = (
        start(trained.folder, max_num_batched_tokens=16, **options),
        trained.passage[:40],
    )
    free = engine.add(request(prompt, 60))
    bound = engine.add(request(prompt, 60, constraint=NoSevenths(), logprobs=3))
    updates = finish(engine)
    tokens = tokens_of(updates[bound])
    expected = reference_logits(trained.folder, prompt + tokens)[39:-1].log_softmax(1)
    allowed = torch.tensor(np.stack([NoSevenths.allowed(position) for position in range(60)]))
    assert (
        tokens == expected.where(allowed, -torch.inf).argmax(1).tolist() != tokens_of(updates[free])
    )

    found = [each for update in updates[bound] for each in update.logprobs]
    assert [x.logprob for x in found] == pytest.approx(
        expected[range(60), tokens].tolist(), abs=2e-3
    )
    assert [[token for token, _ in x.top] for x in found] == expected.topk(3).indices.tolist()
    assert not any(update.logprobs for update in updates[free])
