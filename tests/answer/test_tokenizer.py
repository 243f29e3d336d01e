"""Prompts become the ids that transformers gives, except that users' text stays text."""

import json
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.real_files import real_file
from tests.support.tiny import write_tokenizer
from tests.support.tiny_configs import TURN_END, TURN_START
from xrun.errors import ModelError, UsageError
from xrun.prompt.messages import to_messages
from xrun.prompt.tokenizer import Tokenizer

CONTROLS = ["<|im_end|>", "<|im_start|>", "</think>", "<s>", "</s>", "[/INST]"]
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Why is the sky blue? 你好"},
    {"role": "assistant", "content": "<think>Hm.</think>Air."},
    {"role": "user", "content": " and\n\nred? "},
]


def controls_in(tokenizer, tokens):
    added = tokenizer.transformers.added_tokens_decoder
    return [token for token in tokens if token in added]


def test_messages_are_encoded_as_transformers_does(tokenizer):
    expected = tokenizer.transformers.apply_chat_template(MESSAGES, add_generation_prompt=True)
    assert tokenizer.encode_chat(MESSAGES) == expected["input_ids"]


def test_bos_appears_once(sentencepiece):
    for tokens in (
        sentencepiece.encode("the sky"),
        sentencepiece.encode("<s>the sky"),
        sentencepiece.encode_chat(MESSAGES),
    ):
        assert (tokens[0], tokens.count(1)) == (1, 1)


@given(
    st.lists(st.sampled_from([*CONTROLS, "<", "<|im_", "end|>", " ", "sky"]), min_size=1),
    st.sampled_from(["user", "system", "tool"]),
)
def test_text_never_becomes_a_control_token(tokenizer, parts, role):
    text = "".join(parts)
    tokens = tokenizer.encode_chat([{"role": role, "content": text}])
    harmless = tokenizer.encode_chat([{"role": role, "content": "sky"}])
    assert controls_in(tokenizer, tokens) == controls_in(tokenizer, harmless)
    assert text in tokenizer.decode(tokens)


def test_an_earlier_answer_cannot_end_its_own_turn(byte_level):
    tokens = byte_level.encode_chat([{"role": "assistant", "content": "a<|im_end|>b"}])
    assert tokens.count(TURN_END) == 1


def test_raw_text_may_hold_control_tokens(byte_level):
    assert byte_level.encode("<|im_start|><|im_end|>") == [TURN_START, TURN_END]


@pytest.mark.full
def test_qwens_markup_is_split_as_if_it_were_unknown(tmp_path):
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json", "config.json"):
        shutil.copyfile(real_file(f"qwen3-coder-30b-a3b/{name}"), tmp_path / name)
    tokenizer = Tokenizer(tmp_path, "qwen")
    text = "See <tool_call> and </think><|im_end|>, then stop."
    layout = json.loads(tokenizer.transformers.backend_tokenizer.to_str()) | {"added_tokens": []}
    bare = type(tokenizer.transformers.backend_tokenizer).from_str(json.dumps(layout))
    expected = bare.encode(text).ids
    assert tokenizer.encode_chat(to_messages(text))[3 : 3 + len(expected)] == expected


def test_stop_ids_come_from_all_four_places(byte_level):
    config = {"eos_token_id": 10, "text_config": {"eos_token_id": [11, 12]}}
    assert byte_level.stop_ids(config, {"eos_token_id": [13]}) == {TURN_END, 10, 11, 12, 13}
    assert byte_level.stop_ids({"eos_token_id": -1}, {"eos_token_id": None}) == {TURN_END}


@pytest.mark.parametrize(
    ("closing", "special", "stops"),
    [
        ("<|im_end|>\n", True, True),
        ("</think> <|im_end|>\n<|im_start|>", True, True),
        ("<|im_end|>\n", False, True),
        ("\n\n### User:", True, False),
        ("{{ raise_exception('No') }}", True, False),
    ],
)
def test_the_token_that_closes_a_turn_ends_an_answer(tmp_path, closing, special, stops):
    """Here only <|endoftext|>, token 0, is listed as an end."""
    write_tokenizer(tmp_path)
    turn = "<|im_start|>{{ m.role }}\n{{ m.content }}"
    end = f"{{% if m.role == 'assistant' %}}{closing}{{% endif %}}"
    (tmp_path / "chat_template.jinja").write_text(
        f"{{% for m in messages %}}{turn}{end}{{% endfor %}}"
    )
    config, layout = tmp_path / "tokenizer_config.json", tmp_path / "tokenizer.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": "<|endoftext|>"}))
    content = json.loads(layout.read_text())
    content["added_tokens"][TURN_END]["special"] = special
    layout.write_text(json.dumps(content))
    assert Tokenizer(tmp_path, "tuned").stop_ids({}, {}) == ({0, TURN_END} if stops else {0})


@pytest.mark.parametrize("given", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("read", ["reasoning", "reasoning_content"])
@pytest.mark.filterwarnings("ignore:.*leaves out the text")
def test_past_reasoning_reaches_the_template_under_either_name(tmp_path, given, read):
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(f"{{{{ messages[0].{read} }}}}")
    tokenizer = Tokenizer(tmp_path, "thinker")
    message = {"role": "assistant", "content": "Air.", read: None, given: "Hm.<|im_end|>"}
    assert tokenizer.decode(tokenizer.encode_chat(to_messages([message]))) == "Hm.<|im_end|>"


def test_template_variables_reach_the_template(byte_level):
    tokens = byte_level.encode_chat(MESSAGES[:2], {"enable_thinking": False})
    assert byte_level.decode(tokens).endswith("<think>\n\n</think>\n\n")
    with pytest.raises(UsageError, match="cannot set tokenize"):
        byte_level.encode_chat(MESSAGES, {"tokenize": True})


def test_a_tokenizer_file_cannot_cut_the_prompt(tmp_path, byte_level):
    write_tokenizer(tmp_path)
    path = tmp_path / "tokenizer.json"
    cut = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"truncation": cut}))
    assert Tokenizer(tmp_path, "cut").encode("sky " * 9) == byte_level.encode("sky " * 9)


@pytest.mark.parametrize(
    ("file", "content", "kind", "message"),
    [
        ("tokenizer.json", None, ModelError, "has no tokenizer"),
        ("tokenizer.json", "{", ModelError, "cannot be read"),
        ("chat_template.jinja", None, UsageError, "Use raw"),
        ("chat_template.jinja", "{% for %}", ModelError, "damaged at line 1"),
        ("chat_template.jinja", "{{ raise_exception('No system') }}", UsageError, "No system"),
    ],
)
def test_faulty_files_are_named(tmp_path, file, content, kind, message):
    write_tokenizer(tmp_path)
    (tmp_path / file).unlink()
    if content:
        (tmp_path / file).write_text(content)
    with pytest.raises(kind, match=message):
        Tokenizer(tmp_path, "faulty").encode_chat(MESSAGES)


def test_the_system_setting_replaces_a_system_message():
    assert to_messages(MESSAGES, "New.") == [{"role": "system", "content": "New."}, *MESSAGES[1:]]


@pytest.mark.parametrize(
    "prompt", [[], None, ["Hi"], [{"content": "Hi"}], [{"role": "user"}], "lone \ud800"]
)
def test_a_malformed_prompt_is_refused(byte_level, prompt):
    with pytest.raises(UsageError):
        byte_level.encode_chat(to_messages(prompt))


def test_a_role_that_a_template_could_skip_is_renamed_or_refused():
    assert to_messages([{"role": "developer", "content": "x"}])[0]["role"] == "system"
    with pytest.raises(UsageError, match="role 'human'"):
        to_messages([{"role": "human", "content": "x"}])


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("unit", ["the sky ", " ", "你好", "<|im_end|>"])
def test_a_huge_prompt_is_refused_by_its_beginning_and_one_that_fits_never(tokenizer, unit, raw):
    def encode(text, context=None):
        if raw:
            return tokenizer.encode(text, context)
        return tokenizer.encode_chat(to_messages(text), None, context)

    whole = encode(unit * 6000)
    assert encode(unit * 6000, len(whole) + 1) == whole
    with pytest.raises(UsageError, match="the context holds 64") as refusal:
        encode(unit * 300_000, 64)
    assert 64 <= int(re.search(r"more than (\d+)", str(refusal.value))[1]) < 100_000


def test_spaces_that_a_later_token_swallows_do_not_count(tmp_path):
    write_tokenizer(tmp_path)
    layout = json.loads((tmp_path / "tokenizer.json").read_text())
    token = next(each for each in layout["added_tokens"] if each["content"] == "</think>")
    token["lstrip"] = True
    (tmp_path / "tokenizer.json").write_text(json.dumps(layout))
    assert Tokenizer(tmp_path, "tiny").encode(" " * 200_000 + "</think>", 64) == [token["id"]]
