"""Command lines that other engines are reported to fail on, run on tiny checkpoints."""

import json
import shlex

import pytest
import torch

from xrun.cli.main import main

FP8_CACHE = (
    "--dtype auto --kv-cache-dtype fp8 --max-num-seqs 128 --max_num_batched_tokens 5048 "
    "--max-model-len 5048"
)

pytestmark = pytest.mark.parametrize("eager", ["", "--enforce-eager"], ids=["recorded", "eager"])


@pytest.fixture
def chat(capsys, eager):
    def run(model, flags, prompt="Why is the sky blue?"):
        capsys.readouterr()
        words = ["chat", "--model", str(model), "--json", "--no-stdin", *shlex.split(flags)]
        code = main([*words, *eager.split(), prompt])
        out, err = capsys.readouterr()
        assert code == 0, err
        return json.loads(out)

    return run


def test_llama_with_an_fp8_cache(tiny, chat):
    model = tiny("llama3", dtype=torch.bfloat16, max_position_embeddings=131072)
    result = chat(model, f"{FP8_CACHE} --ignore-eos --max-tokens 20")
    assert (result["plan"]["dtype"], result["plan"]["kv_cache_dtype"]) == ("bfloat16", "fp8_e4m3")
    assert len(set(result["token_ids"])) > 5


def test_smollm2_with_an_fp8_cache(smol, chat):
    assert "sunlight" in chat(smol, f"{FP8_CACHE} --max-tokens 24")["text"]
