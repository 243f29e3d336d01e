"""However the work is cut or shared, the tokens are the same."""

import pytest

from tests.support.drive import (
    answer,
    answer_all,
    assert_same_logits,
    logits,
    prompt,
    request,
    start,
)
from tests.support.oracle import reference_logits, reference_tokens
from xrun.sampling import Sampling

SEEDED = Sampling(temperature=1.2, top_k=50, top_p=0.95, repetition_penalty=1.2, seed=11)


@pytest.mark.parametrize("chunk", [1, 7, 16, 33, 512])
def test_chunked_equals_whole(tiny, chunk):
    folder, tokens = tiny("qwen3"), prompt(70)
    engine = start(folder, max_num_batched_tokens=chunk, block_size=16)
    assert_same_logits(logits(engine, tokens), reference_logits(folder, tokens))
    assert answer(engine, tokens, 8) == reference_tokens(folder, tokens, 8)


def test_every_prompt_length_across_tile_page_and_chunk_edges(tiny):
    folder, tokens = tiny("llama"), prompt(140)
    expected = reference_logits(folder, tokens).argmax(-1).tolist()
    engine = start(folder, max_num_batched_tokens=48, block_size=32)
    found = []
    for length in range(1, 141):
        for pages in engine.runner.program.cache.pages.values():
            pages.pool.fill_(255)
        found += answer(engine, tokens[:length], 1)
    assert found == expected


@pytest.mark.parametrize("slots", [2, 5, 11])
def test_batched_equals_alone(tiny, slots):
    requests = [
        request(prompt(1 + 13 * index), 3 + 7 * index % 20, *[SEEDED] * (index % 2))
        for index in range(14)
    ]
    alone = answer_all(start(tiny("qwen2"), max_num_seqs=1), requests)
    assert answer_all(start(tiny("qwen2"), max_num_seqs=slots), requests) == alone
    assert [len(each) for each in alone] == [each.max_tokens for each in requests]


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16", "quantization": "int4"}])
def test_replayed_equals_eager(tiny, options):
    requests = [request(prompt(5 + 30 * index), 30 - 9 * index, SEEDED) for index in range(3)]
    eager = answer_all(start(tiny("llama"), enforce_eager=True, **options), requests)
    assert answer_all(start(tiny("llama"), **options), requests) == eager


def test_backends_sample_alike(tiny):
    sycl, reference = (start(tiny("llama"), backend=each) for each in ("sycl", "torch"))
    assert answer(sycl, prompt(9), 30, SEEDED) == answer(reference, prompt(9), 30, SEEDED)


def test_prompts_a_b_a_give_the_same_a_twice(tiny):
    engine = start(tiny("llama"), max_num_seqs=1)
    first, other, again = (answer(engine, prompt(size), 20, SEEDED) for size in (9, 100, 9))
    assert first == again != other
