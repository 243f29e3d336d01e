"""A DSpine drafter drafts what its makers' equations give, and changes no answer."""

import pytest

from tests.engine.test_drafters import mixed_load
from tests.support.drafters import BLOCK
from tests.support.drive import answer_all, plan_for, request, start
from tests.support.dspine import DSpine
from xrun.errors import ModelError


@pytest.fixture(scope="module")
def oracle(trained):
    return DSpine(trained.folder)


def drafting(folder, count=BLOCK - 1):
    config = {"model": str(folder), "num_speculative_tokens": count, "prompt_lookup_max": 0}
    return {"speculative_config": config}


@pytest.mark.parametrize("backend", ["sycl", "torch"])
def test_the_drafts_of_each_sequence_in_a_batch(trained, oracle, tmp_path, backend):
    engine = start(trained.folder, backend=backend, **drafting(oracle.save(tmp_path), 7))
    texts = {engine.add(request(x, 99)): x for x in (trained.passage[:20], trained.passage[5:39])}
    changed = 0
    for _ in range(4):
        for update in engine.step():
            texts[update.request_id] += update.tokens
        for text, drafts in zip(texts.values(), engine._output.drafts, strict=True):
            expected, unrefined = oracle.drafts(text, 8)
            assert drafts == expected
            changed += expected != unrefined
    assert changed > 4


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_mixed_load_gives_the_plain_answers(trained, oracle, tmp_path, on_ranks, ranks):
    engine = on_ranks(trained.folder, ranks, **drafting(oracle.save(tmp_path), 5))
    expected = answer_all(start(trained.folder, mtp=0), mixed_load(trained.passage))
    assert answer_all(engine, mixed_load(trained.passage)) == expected


@pytest.mark.parametrize(
    "changes", [{"selected_prefix_terminal": True}, {"selected_prefix_feature_layers": [2]}]
)
def test_another_form_is_refused_by_name(trained, oracle, tmp_path, changes):
    with pytest.raises(ModelError, match=f"DSpine with a {next(iter(changes))}"):
        plan_for(trained.folder, draft=str(oracle.save(tmp_path, **changes)))
