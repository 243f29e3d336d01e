import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xrun.bench.dataset import read_pairs
from xrun.bench.workload import repeat_to, sample_pairs
from xrun.errors import UsageError

PAIRS = [("Où est le café ?", "Là-bas,\nà gauche."), ("Why?", "Because.")]


def entry(*turns):
    return {"conversations": [{"from": "human", "value": turn} for turn in turns]}


ENTRIES = [entry(*PAIRS[0]), entry("a", None), entry("alone"), {"id": 1}, entry(*PAIRS[1], "third")]
TEXT = json.dumps(ENTRIES, ensure_ascii=False, indent=1)


def encode(text):
    return list(text.encode())


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        "\n\n".join(map(json.dumps, ENTRIES)).encode(),
        "\r".join(map(json.dumps, [*ENTRIES, entry(), {"conversations": [None, None]}])).encode(),
    ],
    ids=["plain", "mark", "utf-16", "lines", "CR alone"],
)
def test_files_give_the_first_two_turns_of_entries_that_have_two(tmp_path, data):
    (tmp_path / "data.json").write_bytes(data)
    assert read_pairs(tmp_path / "data.json") == PAIRS


def test_a_file_larger_than_any_prompt_is_read(tmp_path):
    (tmp_path / "data.json").write_text(json.dumps([entry("a" * 2**20, "b")] * 9))
    assert len(read_pairs(tmp_path / "data.json")) == 9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no conversation"),
        ('[{"messages": []}]', "no conversation"),
        (TEXT[:-20], "not valid JSON, in entry 5"),
        ("[" * 100_000, "nests more than 100"),
        (json.dumps([entry("a", "b"), entry("a", 3)]), "Entry 2 .* no text"),
        ("[3]", "Entry 1 .* not a JSON object"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("PAR1\0\1\2\3\4\5", "binary"),
    ],
    ids=["empty", "other", "cut", "deep", "no text", "number", "pointer", "binary"],
)
def test_malformed_files_are_named_with_the_cause(tmp_path, text, message):
    (tmp_path / "data.json").write_text(text)
    with pytest.raises(UsageError, match=message) as caught:
        read_pairs(tmp_path / "data.json")
    assert "data.json" in str(caught.value)


@pytest.mark.parametrize(
    ("prompt", "reply", "fixed", "kept"),
    [
        (4, 4, None, True),
        (3, 4, None, False),
        (4, 3, None, False),
        (1024, 1024, None, True),
        (1025, 4, None, False),
        (1024, 1025, None, False),
        (4, 0, 1, True),
        (4, 3000, 8, True),
        (3, 4, 8, False),
        (1000, 4, 1049, False),
    ],
)
def test_length_limits(prompt, reply, fixed, kept):
    samples = sample_pairs([("a" * prompt, "b" * reply), ("keep", "this")], encode, 2, fixed, 0)
    found = [sample.output_len for sample in samples if sample.prompt == (ord("a"),) * prompt]
    assert found == ([fixed or reply] if kept else [])


@given(seed=st.integers(0, 2**32), count=st.integers(1, 40))
def test_order_is_that_of_pythons_seeded_global_generator(seed, count):
    pairs = [("a" * length, "b" * (30 - length)) for length in range(30)]
    random.seed(seed)
    expected = pairs.copy()
    random.shuffle(expected)
    expected = [(len(a), len(b)) for a, b in expected if min(len(a), len(b)) >= 4][:count]
    random.seed(seed)
    expected += [random.choice(expected) for _ in range(count - len(expected))]

    samples = repeat_to(sample_pairs(pairs, encode, count, None, seed), count, seed)
    assert [(len(sample.prompt), sample.output_len) for sample in samples] == expected


def test_half_a_surrogate_pair_does_not_reach_the_tokenizer():
    (sample,) = sample_pairs([("cut \ud83d", "off \ud83d")], encode, 1, None, 0)
    assert bytes(sample.prompt) == b"cut ?"


def test_no_usable_conversation_is_an_error():
    with pytest.raises(UsageError, match="Lower --output-len"):
        sample_pairs(PAIRS, encode, 1, 2048, 0)
