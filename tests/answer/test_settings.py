import json
import shutil
import subprocess
import sys

import pytest
import torch

from xrun import load
from xrun.errors import ModelError, UsageError
from xrun.sampling import FREE_TEXT_SAMPLING, Sampling
from xrun.settings import Settings

TOOL = {"type": "function", "function": {"name": "weather"}}
TUNED = {"do_sample": True, "temperature": 0.7, "top_k": 20, "repetition_penalty": 1.05}


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        ({}, {}, FREE_TEXT_SAMPLING),
        ({"do_sample": None, "top_k": None}, {"seed": 3}, FREE_TEXT_SAMPLING | {"seed": 3}),
        ({}, {"presence_penalty": 0}, FREE_TEXT_SAMPLING | {"presence_penalty": 0}),
        ({}, {"tools": [TOOL]}, FREE_TEXT_SAMPLING),
        ({}, {"tools": [TOOL], "tool_choice": "required"}, {"temperature": 0}),
        ({}, {"schema": {"type": "object"}}, {"temperature": 0}),
        ({}, {"temperature": 0}, {"temperature": 0}),
        ({}, {"temperature": 0.5}, {"temperature": 0.5}),
        ({}, {"override_generation_config": {"do_sample": True}}, {}),
        ({"do_sample": False}, {}, {"temperature": 0}),
        ({}, {"top_p": 0.9}, {"top_p": 0.9}),
        ({"temperature": 0.6}, {}, {"temperature": 0.6}),
        ({"temperature": 0.6, "do_sample": False}, {}, {"temperature": 0}),
        ({"do_sample": False}, {"temperature": 0.5}, {"temperature": 0.5}),
        (TUNED, {"top_k": 0}, {"temperature": 0.7, "repetition_penalty": 1.05}),
        (TUNED, {"generation_config": "VLLM"}, {}),
        (
            TUNED,
            {"override_generation_config": {"temperature": 0.2, "top_k": 5}, "top_k": 3},
            {"temperature": 0.2, "top_k": 3, "repetition_penalty": 1.05},
        ),
        (
            {"temperature": 0.6},
            {"override_generation_config": {"do_sample": False}},
            {"temperature": 0},
        ),
    ],
)
def test_options_win_over_overrides_and_those_over_the_checkpoint(config, settings, expected):
    assert Settings(**settings).sampling(config) == Sampling(**expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": ["end", ""]}, "stop"),
        ({"raw": True, "system": "Be brief."}, "raw"),
        ({"generation_config": "folder"}, "auto, vllm"),
        ({"override_generation_config": {"num_beams": 2}}, "num_beams"),
        ({"override_generation_config": {"top_k": "many"}}, "top_k"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(UsageError, match=message):
        Settings(**settings)


def test_errors_name_options_as_each_front_end_does_and_leave_the_users_text_alone():
    with pytest.raises(UsageError) as refusal:
        Settings(schema={}, stop="{x} --top-p")
    assert str(refusal.value).startswith("stop '{x} --top-p' could cut")
    assert refusal.value.render({}).startswith("--stop '{x} --top-p' could cut")


def test_a_client_imports_no_parser_and_no_sandbox():
    program = "import sys, xrun.settings, xrun.answer.events; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"xrun.answer.tool_parsers", "xrun.answer.grammar", "xrun.io.sandbox"} & {*modules}


def test_a_faulty_generation_config_is_the_models_fault_and_can_be_overruled():
    with pytest.raises(ModelError, match="generation_config"):
        Settings().sampling({"top_p": 7})
    assert Settings(top_p=0.5).sampling({"top_p": 7}).top_p == 0.5


def test_any_64_bit_seed_is_repeatable_and_its_own(tiny):
    def answers(backend):
        llm = load(tiny("llama"), backend=backend, dtype="float32", max_model_len=64)
        hot = {"temperature": 5, "max_tokens": 6, "ignore_eos": True}
        return [tuple(llm.generate("Hi", seed=seed, **hot).token_ids) for seed in seeds]

    seeds = [-2, -(2**63), 0, 1, 2**63 - 1]
    found = answers("sycl")
    assert (found, len(set(found))) == (answers("torch"), len(seeds))
    for seed in (2**63, -(2**63) - 1):
        with pytest.raises(UsageError, match="seed"):
            Settings(seed=seed)


def with_generation_config(source, folder, config):
    shutil.copytree(source, folder)
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("backend", ["sycl", "torch"])
def test_suppressed_tokens_are_avoided_as_transformers_does(tiny, tmp_path, backend):
    from transformers import AutoModelForCausalLM

    prompt, options = [5, 6, 7], {"backend": backend, "dtype": "float32", "max_model_len": 64}
    greedy = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
    banned = load(tiny("llama"), **options).generate(prompt, **greedy).token_ids[:3]
    folder = with_generation_config(tiny("llama"), tmp_path / "m", {"suppress_tokens": banned})
    oracle = AutoModelForCausalLM.from_pretrained(folder)
    expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=8)[0, 3:].tolist()
    assert not set(expected) & set(banned)
    llm = load(folder, **options)
    assert llm.generate(prompt, **greedy).token_ids == expected
    assert llm.generate(prompt, **greedy, logit_bias={banned[0]: 100}).token_ids == expected


def test_suppressed_tokens_that_are_no_ids_are_refused(tiny, tmp_path):
    folder = with_generation_config(tiny("llama"), tmp_path / "m", {"suppress_tokens": ["<a>"]})
    with pytest.raises(ModelError, match="suppress_tokens"):
        load(folder, backend="torch")
