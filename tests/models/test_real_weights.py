"""In float32, real models give transformers' tokens. SmolLM3's oracle needs 13 GB of memory."""

import gc
from functools import cache

import pytest

from tests.support.drive import answer, assert_same_logits, logits
from tests.support.oracle import reference_logits, reference_model, reference_tokens

pytestmark = pytest.mark.full

SMOLLM3, GRANITE = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"
DENSE_GRANITE = "ibm-granite/granite-3.3-2b-instruct"
COUNT = 24


@cache
def reference(model):
    """The prompt, its logits and the answer. The oracle's weights are gone before xrun loads."""
    from transformers import AutoTokenizer

    text = "The sky is blue by day and red at sunset. A physicist would explain it like this:"
    tokens = AutoTokenizer.from_pretrained(model).encode(text)
    found = tokens, reference_logits(model, tokens), reference_tokens(model, tokens, COUNT)
    reference_model.cache_clear()
    gc.collect()
    return found


@pytest.mark.parametrize(
    ("model", "ranks", "apart"),
    [
        (GRANITE, 1, False),
        (GRANITE, 2, False),
        (GRANITE, 2, True),
        (SMOLLM3, 1, False),
        (DENSE_GRANITE, 1, False),
    ],
)
def test_tokens_and_logits(on_ranks, model, ranks, apart):
    tokens, expected_logits, expected_answer = reference(model)
    engine = on_ranks(model, ranks, enable_expert_parallel=apart)
    assert_same_logits(logits(engine, tokens), expected_logits)
    assert answer(engine, tokens, COUNT) == expected_answer
