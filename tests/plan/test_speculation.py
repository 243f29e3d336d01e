import json
import shutil

import pytest

from benchmarks.xe.models import MODELS, write_dflash
from tests.support.drafters import dflash_for
from tests.support.drive import plan_for, start
from tests.support.oracle import reference_model
from xrun import make_plan
from xrun.errors import ModelError, UsageError


@pytest.mark.parametrize(
    ("options", "method", "drafts"),
    [
        ({}, "mtp", 15),
        ({"mtp": 16}, "mtp", 16),
        ({"mtp": 0}, None, 0),
        ({"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}, "mtp", 2),
        ({"speculative_config": {"method": "qwen3_next_mtp"}}, "mtp", 15),
        ({"speculative_config": {"num_speculative_tokens": 0}}, None, 0),
        ({"speculative_config": {"method": "ngram"}}, "ngram", 15),
        ({"speculative_config": {"model": "ngram", "prompt_lookup_max": 1}}, "ngram", 15),
        ({"draft": "NGRAM", "speculative_config": {"num_speculative_tokens": 4}}, "ngram", 4),
        ({"speculative_config": {"method": "mtp", "model": "the/same"}}, "mtp", 15),
    ],
)
def test_the_head_is_loaded_only_when_it_drafts(trained, options, method, drafts):
    plan = plan_for(trained.folder, **options)
    assert (plan.speculation and plan.speculation.method, plan.drafts) == (method, drafts)
    assert ("mtp.fc" in plan.weight_formats) == (method == "mtp")
    assert plan.limits.adaptive == (drafts == 15)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("mtp", "JSON object"),
        ([2], "JSON object"),
        ({"method": "eagle"}, "mtp, ngram, draft_model, dflash, not 'eagle'"),
        ({"method": "dflash"}, "needs a model"),
        ({"model": " "}, "needs a model"),
        (
            {"model": "a/b", "quantization": "int3"},
            "speculative_config, quantization must be one of auto, none, int4",
        ),
        ({"method": "ngram", "prompt_lookup_max": 0}, "1 or more"),
        *(({"num_speculative_tokens": x}, "from 0 up to 16") for x in (17, -1, 2.5, "2", True)),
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
    [
        ({"mtp": 17}, "from 0 up to 16"),
        ({"mtp": 2, "draft": "ngram"}, "mtp and draft"),
        ({"draft": "ngram", "speculative_config": {"method": "mtp"}}, "both name"),
        ({"mtp": 2, "speculative_config": {}}, "Give one of them"),
    ],
)
def test_bad_options_are_refused(tiny, options, message):
    with pytest.raises(UsageError, match=message):
        plan_for(tiny("llama"), **options)


def test_a_key_with_no_effect_gets_a_note(tiny):
    plan = plan_for(tiny("llama"), speculative_config={"method": "ngram", "disable_logprobs": True})
    assert any("disable_logprobs" in note for note in plan.notes)


@pytest.mark.parametrize("kind", ["qwen3_5", "dflash2"])
def test_a_drafter_is_counted_as_it_is_allocated(trained, drafter, kind):
    engine = start(trained.folder, draft=str(drafter(kind)), dtype="bfloat16")
    plan, program = engine.plan, engine.runner.program
    plain = plan_for(trained.folder, mtp=0, max_model_len=512, max_num_seqs=4, dtype="bfloat16")
    assert (plan.speculation.method, plan.speculation.quantization) == (
        "dflash" if "dflash" in kind else "draft_model",
        "int4",
    )
    assert plan.memory.weights - plain.memory.weights >= plan.drafter_bytes > 0
    assert plan.memory.kv_cache == sum(x.pool.nbytes for x in program.cache.pages.values())
    assert plan.memory.kv_cache > plain.memory.kv_cache
    assert (
        plan.memory.total >= plan.memory.weights + program.arena.nbytes + program.workspace.nbytes
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 64}, "a width of 64, and not of 128"),
        ({"vocab_size": 600}, "a vocabulary of 600"),
        ({"num_target_layers": 36}, "a layer count of 36"),
        ({"dflash_config": {"target_layer_ids": [1, 4]}}, "reads layer 4"),
        ({"dflash_config": {"target_layer_ids": [1, 1]}}, "different layers"),
        ({"mask_token_id": 515}, "mask_token_id"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
    ],
)
def test_a_dflash_drafter_for_another_model_is_refused(trained, tmp_path, changes, message):
    dflash_for(reference_model(trained.folder), **changes).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=message):
        plan_for(trained.folder, draft=str(tmp_path))


def test_a_drafter_in_the_wrong_role_is_refused(trained, drafter, tiny):
    block, model = str(drafter("dflash")), str(tiny("llama"))
    with pytest.raises(ModelError, match="cannot answer on its own"):
        plan_for(block)
    with pytest.raises(UsageError, match="is a whole model"):
        plan_for(trained.folder, speculative_config={"method": "dflash", "model": model})
    with pytest.raises(UsageError, match="is a DFlash drafter"):
        plan_for(trained.folder, speculative_config={"method": "draft_model", "model": block})


def test_a_block_bounds_the_count(trained, tmp_path):
    dflash_for(reference_model(trained.folder), block_size=8).save_pretrained(tmp_path)
    assert plan_for(trained.folder, draft=str(tmp_path)).drafts == 7
    with pytest.raises(UsageError, match="up to 7 tokens"):
        plan_for(
            trained.folder, draft=str(tmp_path), speculative_config={"num_speculative_tokens": 8}
        )


def test_a_draft_model_with_other_tokens_is_refused(tiny, tmp_path):
    with pytest.raises(ModelError, match="has 40 tokens, and not 515"):
        plan_for(tiny("llama"), draft=str(tiny("llama", vocab_size=40)))
    file = shutil.copytree(tiny("qwen3"), tmp_path / "other") / "tokenizer.json"
    saved = json.loads(file.read_text())
    vocabulary = saved["model"]["vocab"]
    saved["model"]["vocab"] = dict(zip(vocabulary, reversed(vocabulary.values()), strict=True))
    file.write_text(json.dumps(saved))
    with pytest.raises(ModelError, match="stand for other tokens"):
        plan_for(tiny("llama"), draft=str(file.parent))


def test_the_27b_fits_a_b70_with_15_drafts_and_4_slots_at_64k(tmp_path):
    folder = MODELS["27B"].write(tmp_path)
    sizes = {"card": "b70", "max_num_seqs": 4, "max_model_len": 65536}
    plan, plain = (make_plan(folder, mtp=count, **sizes) for count in (15, 0))
    assert (plan.max_model_len, plan.max_num_seqs, plan.drafts) == (65536, 4, 15)
    assert plan.speculation.draft_vocab_size == 98304
    each = (x.memory.state / (4 + x.cached_prefixes) for x in (plan, plain))
    assert next(each) < 1.35 * next(each)
    drafter = str(write_dflash(tmp_path / "dflash"))
    assert make_plan(folder, draft=drafter, kv_cache_dtype="fp8", **sizes).drafts == 15
