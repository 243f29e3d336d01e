"""Granite's multipliers reach sampling, drafts and rounded weights."""

import pytest

from tests.support.drive import answer, logits, prompt, request, start, updates_for
from tests.support.held_weights import watching_loads, with_held_weights
from tests.support.oracle import reference_logits, reference_tokens


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_tied_head_that_is_quantized_at_load(tiny, tmp_path, on_ranks, ranks):
    folder, tokens = tiny("granite", tie_word_embeddings=True), prompt(30)
    with watching_loads() as packings:
        engine = on_ranks(folder, ranks, quantization="int4", backend="torch")
    assert engine.plan.weight_formats["model.embed_tokens"].startswith("int6")
    expected = reference_logits(with_held_weights(folder, packings, tmp_path / "held"), tokens)
    assert (logits(engine, tokens) - expected).norm() < 2e-5 * expected.norm()


def test_log_probabilities_are_those_of_the_scaled_logits(tiny):
    folder, tokens = tiny("granitemoe"), prompt(20)
    found = updates_for(start(folder), request(tokens, 1, logprobs=0))[-1].logprobs[0].logprob
    expected = reference_logits(folder, tokens)[-1].log_softmax(0)
    assert found == pytest.approx(float(expected.max()), abs=1e-4)


def test_drafts_on_two_ranks(tiny, on_ranks):
    ngram = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    folder, tokens = tiny("granitemoe"), prompt(20, vocabulary=9)
    engine = on_ranks(folder, 2, speculative_config=ngram)
    assert answer(engine, tokens, 12) == reference_tokens(folder, tokens, 12)
