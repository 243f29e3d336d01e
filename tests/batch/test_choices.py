"""Several choices, prompts of token ids and the fields that steer tokens."""

import pytest
from transformers import AutoTokenizer

from tests.batch.lines import by_id, choice, texts
from tests.support.oracle import reference_logits, reference_tokens
from xrun.batch.rows import read_request
from xrun.settings import Settings


def body(out, key):
    return by_id(out)[key]["response"]["body"]


def test_each_choice_is_the_answer_of_its_own_seed(batch):
    hot = {"prompt": "Hi", "temperature": 5, "max_tokens": 6, "ignore_eos": True}
    rows = [hot | {"n": 3, "seed": 7}, *(hot | {"seed": seed} for seed in (7, 8, 9))]
    code, out, _ = batch(rows, "--max-num-seqs", 2)
    several, alone = body(out, "1"), texts(out)
    found = [(each["index"], each["message"]["content"]) for each in several["choices"]]
    assert (code, found) == (0, [(0, alone["2"]), (1, alone["3"]), (2, alone["4"])])
    assert len({text for _, text in found}) == 3
    assert several["usage"]["completion_tokens"] == 18
    assert several["usage"]["prompt_tokens"] == body(out, "2")["usage"]["prompt_tokens"]


def test_prompts_of_ids_are_echoed_with_transformers_logprobs(batch, tiny):
    prompts, folder = [list(range(40, 90)), [300, 301.0]], tiny("llama")
    asked = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1}
    rows = [{"url": "/v1/completions", "body": asked}, {"prompt": prompts[0], "prompt_logprobs": 0}]
    code, out, err = batch(rows, "--max-tokens", 1)
    assert code == 0, err
    assert body(out, "1")["object"] == "text_completion"
    for prompt, found in zip(prompts, body(out, "1")["choices"], strict=True):
        prompt = list(map(int, prompt))
        tokens = prompt + reference_tokens(folder, prompt, 1)
        expected = reference_logits(folder, tokens)[:-1].log_softmax(1)
        first, *own = found["logprobs"]["token_logprobs"]
        assert first is None
        assert own == pytest.approx(expected[range(len(prompt)), tokens[1:]].tolist(), abs=1e-3)
        best = [max(each.values()) for each in found["logprobs"]["top_logprobs"][1:]]
        assert best == pytest.approx(expected.amax(1).tolist(), abs=1e-3)
        assert found["text"].startswith(AutoTokenizer.from_pretrained(folder).decode(prompt))
    scored = [each["logprob"] for each in choice(by_id(out)["2"])["prompt_logprobs"]]
    echoed = body(out, "1")["choices"][0]["logprobs"]["token_logprobs"]
    assert scored == pytest.approx(echoed[:-1], abs=1e-4)


def test_an_echo_of_token_ids_keeps_its_control_tokens(batch, tiny):
    text = "<|im_start|>Hi<|im_end|>"
    ids = AutoTokenizer.from_pretrained(tiny("llama")).encode(text, add_special_tokens=False)
    asked = {"prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 1}
    _, out, _ = batch([{"url": "/v1/completions", "body": asked}])
    found = choice(by_id(out)["1"])
    assert found["text"].startswith(text)
    assert found["logprobs"]["text_offset"][-1] == len(text)


def test_a_row_lifts_the_thinking_budget_with_minus_one():
    defaults = Settings(thinking_budget=5)
    assert read_request({"prompt": "Hi"}, defaults).settings.thinking_budget == 5
    lifted = read_request({"prompt": "Hi", "thinking_budget": -1}, defaults)
    assert lifted.settings.thinking_budget is None


def test_a_text_completion_takes_no_options_of_the_template():
    defaults = Settings(thinking_budget=5, tool_choice="required")
    settings = read_request({"url": "/v1/completions", "prompt": "Hi"}, defaults).settings
    assert (settings.thinking_budget, settings.needs_call) == (None, False)


def test_an_echo_without_logprobs_keeps_those_of_the_prompt(batch):
    asked = {"prompt": [40, 41], "echo": True, "prompt_logprobs": 0, "max_tokens": 1}
    _, out, _ = batch([{"url": "/v1/completions", "body": asked}])
    assert len(choice(by_id(out)["1"])["prompt_logprobs"]) == 2


def test_stops_wait_for_the_least_length(batch, tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny("llama"))
    (x,) = tokenizer.encode("x", add_special_tokens=False)
    only = {"prompt": "Hi", "raw": True, "max_tokens": 9}
    rows = [
        only | {"logit_bias": {x: 100}},
        only | {"logit_bias": {x: 100}, "stop_token_ids": [x]},
        only | {"logit_bias": {x: 100}, "stop": "x", "min_tokens": 4},
        only | {"logit_bias": {x: 50, tokenizer.eos_token_id: 100}, "min_tokens": 3},
    ]
    code, out, _ = batch(rows)
    assert (code, texts(out)) == (0, {"1": "x" * 9, "2": "", "3": "xxxx", "4": "xxx"})
