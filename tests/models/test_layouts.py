"""The dtype, the rotary base and weight tying are found wherever a config keeps them."""

import json
import shutil

import pytest
import torch

from tests.support.drive import assert_same_logits, logits, plan_for, prompt, start
from tests.support.oracle import reference_logits
from tests.support.tiny import edit_config
from tests.support.tiny_configs import FAMILIES


@pytest.mark.parametrize("stated", [{}, {"torch_dtype": "float16"}, {"dtype": "float32"}])
def test_the_dtype_is_that_of_the_tensors_in_any_layout(tiny, tmp_path, stated):
    folder = shutil.copytree(tiny("llama", dtype=torch.bfloat16), tmp_path / "model")
    edit_config(edit_config(folder, remove=["dtype"]), **stated)
    assert plan_for(folder).to_json()["dtype"] == "bfloat16"


@pytest.mark.full
def test_an_old_nested_layout_with_a_tied_head_agrees_at_position_2000(tiny, tmp_path):
    source = tiny(
        "qwen3_5_nested",
        nest=FAMILIES["qwen3_5_nested"]["nest"] | {"tie_word_embeddings": True},
        tie_word_embeddings=True,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=1,
        linear_num_key_heads=1,
        linear_num_value_heads=1,
    )
    folder = shutil.copytree(source, tmp_path / "old")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    scaling = text.pop("rope_parameters")
    moved = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor")}
    edit_config(folder, text_config=text | moved | {"rope_scaling": scaling})
    tokens = prompt(2001)
    found = logits(start(folder, max_model_len=2048), tokens)
    assert_same_logits(found[-4:], reference_logits(source, tokens)[-4:], 5e-4)
