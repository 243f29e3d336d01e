"""The MTP head computes what transformers' does, however it is stored.

A wrong head leaves the text right and only lowers acceptance, so these look at its logits.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.models.tiers import cases
from tests.support import exports
from tests.support.drive import (
    assert_drafts_match,
    assert_same_logits,
    last_logits,
    plan_for,
    request,
    start,
    tokens_of,
    updates_for,
)
from tests.support.oracle import reference_draft_logits
from tests.support.tiny import edit_config
from xrun.errors import ModelError


def rewritten(source, folder, **files):
    """A checkpoint with the source's small files, and these tensors in each named shard."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    for name, tensors in files.items():
        save_file(tensors, folder / f"{name}.safetensors", metadata={"format": "pt"})
    return folder


def split(folder):
    tensors = exports.read_tensors(folder)
    head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
    return tensors, head


def acceptance(engine, passage):
    updates = updates_for(engine, request(passage[:10], 60))
    assert tokens_of(updates) == passage[10:70]
    return sum(each.accepted for each in updates) / sum(each.drafted for each in updates)


@pytest.mark.parametrize(
    ("drafts", "backend"), cases([(3, "sycl")], [(1, "sycl"), (8, "sycl"), (3, "torch")])
)
def test_draft_logits_after_each_step(trained, drafts, backend):
    engine = start(trained.folder, mtp=drafts, backend=backend, block_size=16)
    accepted = assert_drafts_match(engine, trained.folder, trained.passage[:1], 16)
    assert set(accepted) >= set(range(min(drafts, 3) + 1))


@pytest.mark.parametrize("chunk", cases([16], [1, 33]))
def test_draft_logits_after_a_prompt_in_chunks(trained, chunk):
    engine = start(trained.folder, mtp=2, max_num_batched_tokens=chunk, block_size=16)
    for length in (32, 67):
        assert_drafts_match(engine, trained.folder, trained.passage[:length], 1)


@pytest.mark.parametrize("fork", cases([32, 33], range(30, 35)))
def test_draft_logits_after_a_reused_prefix_diverges_near_a_page_edge(trained, fork):
    """The head's last entry for the shared tokens belongs to the other continuation."""
    engine, passage = (
        start(trained.folder, mtp=2, block_size=16, enable_prefix_caching=True),
        trained.passage,
    )
    for boundary in range(fork - 1, fork + 2):
        updates_for(engine, request(passage[:50], 4, boundary=boundary))
    other = passage[:fork] + passage[100:103]
    number = engine.add(request(other, 50))
    (update,) = engine.step()
    assert update.cached == fork - 1
    expected = reference_draft_logits(trained.folder, other + list(update.tokens), 2)
    assert_same_logits(last_logits(engine), expected[-1])
    engine.abort(number)
    assert_drafts_match(engine, trained.folder, passage[:50], 1)


@pytest.mark.parametrize("indexed", [False, True])
def test_a_head_in_a_file_of_its_own(trained, tmp_path, indexed):
    body, head = split(trained.folder)
    files = {"model-00001-of-00001" if indexed else "model": body, "model_extra_tensors": head}
    folder = rewritten(trained.folder, tmp_path / "m", **files)
    if indexed:
        places = {name: f"{file}.safetensors" for file in files for name in files[file]}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_drafts_match(start(folder, mtp=3), trained.folder, trained.passage[:9], 1)


def test_a_head_is_used_although_the_config_denies_it(trained, tmp_path):
    folder = shutil.copytree(trained.folder, tmp_path / "m")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_config(folder, text_config=text | {"mtp_num_hidden_layers": 0})
    assert acceptance(start(folder, mtp=3), trained.passage) > 0.3


def test_an_absent_head_is_an_error_only_when_it_is_asked_for(tiny):
    assert plan_for(tiny("qwen3_5_nested")).speculation is None
    for requested in ({"mtp": 2}, {"speculative_config": {"method": "mtp"}}):
        with pytest.raises(ModelError, match=r"no MTP head\.\n.*ngram"):
            plan_for(tiny("qwen3_5_nested"), **requested)


def test_half_a_head_is_refused_by_name(trained, tmp_path):
    body, head = split(trained.folder)
    del head["mtp.norm.weight"]
    folder = rewritten(trained.folder, tmp_path / "m", model=body | head)
    with pytest.raises(ModelError, match=r"mtp\.norm"):
        plan_for(folder)
    assert plan_for(folder, mtp=0).speculation is None


@pytest.mark.parametrize("backend", ["sycl", "torch"])
def test_a_head_that_is_not_finite_spoils_no_answer(trained, tmp_path, backend):
    body, head = split(trained.folder)
    head["mtp.fc.weight"][0, 0] = torch.nan
    engine = start(
        rewritten(trained.folder, tmp_path / "m", model=body | head), backend=backend, mtp=3
    )
    updates = updates_for(engine, request(trained.passage[:9], 9))
    assert tokens_of(updates) == trained.passage[9:18]


@pytest.mark.parametrize("stored", cases(["mixed"], ["bfloat16", "int4"]))
def test_heads_of_each_type_on_an_int4_model(trained, trained_int4, tmp_path, stored):
    body, packed = split(trained_int4.folder)
    dense_body, dense = split(trained_int4.reference)
    kept = {"bfloat16": "mtp.", "int4": "none", "mixed": ("mtp.fc", "mtp.layers.0.self_attn.k_")}
    floats = {
        x: y.bfloat16() for x, y in split(trained.folder)[1].items() if x.startswith(kept[stored])
    }
    head = {x: y for x, y in packed.items() if not x.startswith(kept[stored])} | floats
    folder = rewritten(trained_int4.folder, tmp_path / "m", model=body | head)
    reference = rewritten(trained_int4.reference, tmp_path / "r", model=dense_body | dense | floats)
    engine = start(folder, mtp=2)
    formats = [engine.plan.weight_formats[x] for x in ("mtp.fc", "mtp.layers.0.mlp.up_proj")]
    assert ["int4" in each for each in formats] == [stored == "int4", stored != "bfloat16"]
    assert_drafts_match(engine, reference, trained.passage[:20], 2)


def test_drafts_read_a_4_bit_copy_of_the_output_head(trained):
    engine = start(trained.folder, dtype="bfloat16", mtp=3)
    model = engine.runner.program.model
    assert engine.plan.draft_head_copy
    assert model.draft_lm_head is not model.lm_head
    exact = start(trained.folder, mtp=3)
    assert not exact.plan.draft_head_copy
    assert acceptance(engine, trained.passage) > 0.85 * acceptance(exact, trained.passage)
    for each in (engine, exact):
        each.add(request(trained.passage[:1], 20))
        each.step()
    error = (last_logits(engine) - last_logits(exact)).norm() / last_logits(exact).norm()
    assert 0.03 < error < 0.2
