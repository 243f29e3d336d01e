"""Whatever a file says of its model, it runs or is refused with the cause."""

import random
import tracemalloc

import pytest

from tests.checkpoint.gguf.writer import Conversion, write_gguf
from tests.models.tiers import cases
from tests.support.drive import plan_for
from xrun.api import LLM
from xrun.errors import ModelError, XrunError
from xrun.models.families import open_model, translate_gguf
from xrun.options import EngineOptions
from xrun.plan import make_plan

ODD = [None, 0, -1, 1, 3, 4096, 2**31 - 1, 2**63, 0.0, -2.5, 1e38, float("nan"), "x", True, [], [1]]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'"),
        ({"general.architecture": "eagle3"}, "is a drafter's head, not a model"),
        ({"llama.block_count": None}, "llama.block_count is missing"),
        ({"llama.block_count": 2**30}, "must be from 1 to 1,024"),
        ({"llama.block_count": 1}, "does not explain: blk.1"),
        ({"llama.embedding_length": "wide"}, "'wide', and must be a whole number"),
        ({"llama.attention.head_count": 6}, "attn_q.weight in shape"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope' rotary scaling"),
        ({"tokenizer.ggml.pre": "novel"}, "unknown 'novel' pre-tokenizer"),
        ({"tokenizer.ggml.pre": None}, "names no pre-tokenizer"),
        ({"tokenizer.ggml.model": "bert"}, "'bert' tokenizer"),
        ({"tokenizer.ggml.merges": ["z zzz"]}, "gives no token"),
    ],
)
def test_the_cause_is_named(tiny, tmp_path, changes, cause):
    path = write_gguf(tiny("llama"), tmp_path / "model.gguf", changes=changes)
    with pytest.raises(ModelError, match=cause):
        LLM(EngineOptions(model=str(path))).encode("Hello")


@pytest.mark.parametrize(
    ("new", "cause"), [(None, "no tensor .*up_proj"), ("blk.1.odd.weight", "explain: blk.1.odd")]
)
def test_a_missing_or_foreign_tensor(tiny, tmp_path, new, cause):
    def rename(name):
        return new if name == "blk.1.ffn_up.weight" else name

    with pytest.raises(ModelError, match=cause):
        plan_for(write_gguf(tiny("llama"), tmp_path / "model.gguf", rename=rename))


@pytest.mark.parametrize(
    "family",
    cases(
        ["qwen3_5_moe"], ["yarn", "granitemoe", "smollm3", "qwen3_next", "gemma4_moe", "gpt_oss"]
    ),
)
@pytest.mark.parametrize("rounds", [40, pytest.param(600, marks=pytest.mark.full)])
def test_fuzzed_metadata_is_planned_or_refused_in_little_memory(tiny, tmp_path, family, rounds):
    checkpoint = open_model(str(write_gguf(tiny(family), tmp_path / "model.gguf", ["Q8_0"])))
    keys, generator = sorted(Conversion(tiny(family)).metadata()), random.Random(rounds)
    options, refused = EngineOptions(model=checkpoint.name, max_model_len=64), 0
    make_plan(options, checkpoint)
    good = checkpoint.metadata
    tracemalloc.start()
    for _ in range(rounds):
        changed = good | {generator.choice(keys): generator.choice(ODD)}
        checkpoint.metadata = {key: value for key, value in changed.items() if value is not None}
        try:
            translate_gguf(checkpoint)
            make_plan(options, checkpoint)
        except XrunError:
            refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > rounds / 2
    assert peak < 100 << 20
