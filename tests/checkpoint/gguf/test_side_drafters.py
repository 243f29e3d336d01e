"""A drafter in a GGUF file beside the model is found, and drafts what its oracle does."""

import shutil

import pytest

import xrun
from tests.checkpoint.gguf.drafter_writer import write_dflash_gguf, write_mtp_apart
from tests.checkpoint.gguf.writer import write_gguf
from tests.engine.test_drafters import offers
from tests.models.test_releases import with_head  # noqa: F401
from tests.support.drafters import BLOCK, reference_block
from tests.support.drive import assert_drafts_match, plan_for, prompt, start
from xrun.api import LLM
from xrun.batch.results import model_digest
from xrun.checkpoint.gguf.names import side_drafters
from xrun.errors import ModelError
from xrun.options import EngineOptions


@pytest.fixture
def apart(trained, tmp_path):
    return write_mtp_apart(trained.folder, tmp_path / "a-Q2_K.gguf", tmp_path / "mtp-a-Q8_0.gguf")


def test_an_mtp_head_drafts_from_its_own_file(trained, apart):
    accepted = assert_drafts_match(start(apart, mtp=2), trained.folder, trained.passage[:9], 6)
    assert max(accepted) == 2


def test_it_drafts_by_default_unless_the_options_say_otherwise(apart, tmp_path):
    head = str(tmp_path / "mtp-a-Q8_0.gguf")
    plan = plan_for(apart)
    assert (plan.speculation.method, plan.speculation.model) == ("mtp", head)
    assert plan.drafter_bytes > 0
    assert head in plan.notes[0]
    assert plan_for(apart, mtp=0).speculation is None
    assert plan_for(apart, draft="ngram").speculation.model is None
    elsewhere = shutil.move(head, tmp_path / "head.gguf")
    assert plan_for(apart).speculation is None
    assert plan_for(apart, draft=str(elsewhere)).speculation.method == "mtp"


def test_a_batch_resumes_after_a_head_is_added(apart, tmp_path):
    def digests():
        llm = LLM(EngineOptions(model=str(apart)))
        return model_digest(llm), llm.checkpoint.sample_digest()

    with_file = digests()
    (tmp_path / "mtp-a-Q8_0.gguf").unlink()
    assert digests() == with_file


def test_qwen4s_head_drafts_from_its_own_file(with_head, tmp_path):  # noqa: F811
    path = write_mtp_apart(with_head, tmp_path / "a.gguf", tmp_path / "mtp-a.gguf")
    found, expected = (
        [drafts for _, drafts, _ in offers(start(x, mtp=3, backend="torch"), prompt(30), 5)]
        for x in (path, with_head)
    )
    assert found == expected
    assert len({tuple(drafts) for drafts in found}) > 3


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_a_block_drafter_comes_before_an_mtp_head(trained, drafter, apart, tmp_path, kind):
    write_dflash_gguf(drafter(kind), trained.folder, tmp_path / "dflash-a-F32.gguf")
    assert plan_for(apart).speculation.method == "dflash"
    assert plan_for(apart, mtp=2).speculation.method == "mtp"
    config = {"num_speculative_tokens": BLOCK - 1, "prompt_lookup_max": 0}
    engine = start(apart, draft=str(tmp_path / "dflash-a-F32.gguf"), speculative_config=config)
    for tokens, drafts, _ in offers(engine, trained.passage[:40], 4):
        assert drafts == reference_block(drafter(kind), trained.folder, tokens, BLOCK)[1]


@pytest.mark.parametrize("damage", ["cut short", "of another model"])
def test_a_file_that_cannot_draft_is_left_out_unless_it_is_asked_for(tiny, apart, tmp_path, damage):
    head = tmp_path / "mtp-a-Q8_0.gguf"
    if damage == "cut short":
        head.write_bytes(head.read_bytes()[:-1000])
    else:
        write_gguf(tiny("qwen3_5", hidden_size=256), apart)
    plan = plan_for(apart)
    assert plan.speculation is None
    assert f"{head} is not used" in plan.notes[0]
    for options in ({"mtp": 2}, {"draft": "mtp"}):
        with pytest.raises(ModelError, match="mtp-a-Q8_0"):
            plan_for(apart, **options)


def test_a_drafter_that_nobody_asked_for_does_not_shorten_the_context(apart):
    def plan(share, **options):
        options |= {"card": "b580", "max_num_seqs": 1, "max_num_batched_tokens": 512}
        options["enable_prefix_caching"] = False  # Its snapshots would take up any spare memory.
        return xrun.make_plan(apart, gpu_memory_utilization=share, **options)

    assert plan(0.5).speculation
    alone = plan(0.5, mtp=0).memory
    share = 0.5 * 1.05 * alone.total / alone.available
    asked, plain, default = (plan(share, mtp=x) for x in (1, 0, None))
    assert asked.max_model_len < plain.max_model_len == default.max_model_len
    assert "shorten the context" in default.notes[0]


def test_a_drafter_is_no_model(apart, tmp_path):
    with pytest.raises(ModelError, match=r"is an MTP head.*\n.*draft"):
        plan_for(tmp_path / "mtp-a-Q8_0.gguf")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("MTP/mtp-Q-27B-BF16 MTP/mtp-Q-27B-Q4_0 MTP/mtp-Q-27B-Q2_K", {"mtp": "MTP/mtp-Q-27B-Q4_0"}),
        ("Q-27B-Q8_0 mtp-head dflash2-b16-Q8_0", {"dflash": "dflash2-b16-Q8_0", "mtp": "mtp-head"}),
        ("Q-9B-Q8_0 mtp-Q-9B-Q8_0 dflash-Q-9B", {}),
        ("Q-9B-Q8_0 mtp-Q-9B-Q4_0 mtp-q-27b-Q8_0", {"mtp": "mtp-q-27b-Q8_0"}),
        ("Q-27B-MTP-Q8_0 eagle3-Q-27B mmproj-F16", {}),
    ],
)
def test_which_file_belongs_to_a_model(files, expected):
    names = [f"{name}.gguf" for name in ("Q-27B-UD-Q2_K_XL", *files.split())]
    found = side_drafters(names[0], names)
    assert found == {method: f"{name}.gguf" for method, name in expected.items()}
