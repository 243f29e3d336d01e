import pytest

from tests.drive import plan_for
from xrun.errors import UsageError


@pytest.mark.parametrize(
    ("options", "method", "drafts"),
    [
        ({}, "mtp", 3),
        ({"mtp": 8}, "mtp", 8),
        ({"mtp": 0}, None, 0),
        ({"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}, "mtp", 2),
        ({"speculative_config": {"method": "qwen3_next_mtp"}}, "mtp", 3),
        ({"speculative_config": {"num_speculative_tokens": 0}}, None, 0),
        ({"speculative_config": {"method": "ngram"}}, "ngram", 5),
        ({"speculative_config": {"model": "ngram", "prompt_lookup_max": 1}}, "ngram", 5),
    ],
)
def test_the_head_is_loaded_only_when_it_drafts(trained, options, method, drafts):
    plan = plan_for(trained.folder, **options)
    assert (plan.speculation and plan.speculation.method, plan.drafts) == (method, drafts)
    assert ("mtp.fc" in plan.weight_formats) == (method == "mtp")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("mtp", "JSON object"),
        ([2], "JSON object"),
        ({"method": "eagle"}, "mtp, ngram, not 'eagle'"),
        ({"model": "some/draft-model"}, "mtp, ngram"),
        *(({"num_speculative_tokens": x}, "from 0 up to 8") for x in (9, -1, 2.5, "2", True)),
        ({"method": "ngram", "prompt_lookup_min": 0}, "prompt_lookup_min"),
        (
            {"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 3},
            "below prompt_lookup_min",
        ),
    ],
)
def test_a_bad_config_is_refused(tiny, config, message):
    with pytest.raises(UsageError, match=message):
        plan_for(tiny("llama"), speculative_config=config)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"mtp": 9}, "from 0 up to 8"), ({"mtp": 2, "speculative_config": {}}, "Give one of them")],
)
def test_bad_options_are_refused(tiny, options, message):
    with pytest.raises(UsageError, match=message):
        plan_for(tiny("llama"), **options)


def test_a_key_with_no_effect_gets_a_note(tiny):
    plan = plan_for(tiny("llama"), speculative_config={"method": "ngram", "disable_logprobs": True})
    assert any("disable_logprobs" in note for note in plan.notes)
