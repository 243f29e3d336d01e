"""JSON as people save it: encodings, lists and lines, any split into chunks, and the limits."""

import gzip
import itertools
import json
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xrun.errors import UsageError
from xrun.io import json_entries
from xrun.io.json_entries import read_entries
from xrun.io.json_input import MAX_DEPTH, MAX_JSON_BYTES, read_json_file

ROWS = [{"prompt": '“Café” at 5 €, [a] {b} "c" \\'}, {"messages": [{"role": "user"}]}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
LAYOUTS = {
    "lines": "\n".join(LINES),
    "blank lines": "\n \n" + "\n\n".join(LINES) + "\n\n",
    "list": json.dumps(ROWS, ensure_ascii=False),
    "indented list": "\n" + json.dumps(ROWS, ensure_ascii=False, indent=2) + "\n",
}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
VALUES = st.recursive(
    st.none()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('a\\",[]{}\n\u2028é🙂', max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('a"]'), inner, max_size=3),
    max_leaves=6,
)


def outcomes(data, size=2**18):
    found = []
    for entry in read_entries((data[at : at + size] for at in range(0, len(data), size)), "It"):
        try:
            found.append(entry.parse(entry.place))
        except UsageError as error:
            found.append(str(error))
    return found


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_way_to_save_gives_the_same_values(encoding, tmp_path):
    for text, newline in itertools.product(LAYOUTS.values(), ["\n", "\r\n"]):
        data = text.replace("\n", newline).encode(encoding)
        assert outcomes(data) == outcomes(data, 1) == ROWS
    (tmp_path / "s.json").write_bytes(data)
    assert read_json_file(tmp_path / "s.json", "--schema") == ROWS


@given(st.lists(VALUES, max_size=4), st.integers(1, 40), st.sampled_from(["utf-8", "utf-16"]))
def test_any_split_gives_what_json_gives(values, size, encoding):
    rows = [{"value": value} for value in values]
    assert outcomes(json.dumps(values, ensure_ascii=False).encode(encoding), size) == values
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert outcomes(lines.encode(encoding), size) == rows


def test_joined_files_may_each_have_a_mark():
    assert outcomes(b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES)) == ROWS


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ("{'a': 1}", "not valid JSON"),
        ('{"a": NaN}', "NaN"),
        ('{"a": "\0"}', "binary"),
        ("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1), "100 levels"),
        (None, "32 MiB"),
    ],
    ids=["quotes", "nan", "nul", "deep", "long"],
)
def test_a_bad_line_spoils_only_itself(bad, words):
    bad = bad or f'"{"a" * MAX_JSON_BYTES}"'
    first, second, third = outcomes(f"{LINES[0]}\n{bad}\n{LINES[1]}".encode())
    assert [first, third] == ROWS
    assert second.startswith("Line 2 ")
    assert words in second


def test_the_deepest_nesting_allowed_and_brackets_in_strings_pass():
    text = '{"a":' * MAX_DEPTH + json.dumps("[" * 500) + "}" * MAX_DEPTH
    assert outcomes(text.encode()) == outcomes(f"[{text}]".encode()) == [json.loads(text)]


def test_a_line_in_another_encoding_refuses_the_input():
    data = b"\n".join(LINES[0].encode(each) for each in ("utf-8", "cp1252", "utf-8"))
    with pytest.raises(UsageError, match="not valid UTF-8: line 2"):
        outcomes(data)


def test_a_list_keeps_what_json_keeps():
    text = r'["\ud83d a", "\ude00", 18446744073709551615, 0.1, 1.0, 1e2, -0.0]'
    assert repr(outcomes(text.encode())) == repr(json.loads(text))


@pytest.mark.parametrize("chunk", [b'{"prompt": "a"}\n', b'[{"prompt": "a"}'])
def test_an_entry_comes_before_the_next_chunk_is_asked_for(chunk):
    chunks = iter([chunk, b" "])
    assert next(read_entries(chunks, "It")).parse("It") == {"prompt": "a"}
    assert list(chunks) == [b" "]


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_a_piece_may_end_within_any_token_of_a_list(size):
    text = r'[-1.5e+10, 12, true, null, "\ud83d\ude00 \\", {"a": [1, "],"]}, 1E2]'
    assert outcomes(text.encode(), size) == json.loads(text)


def test_a_long_element_is_not_parsed_again_for_each_piece(monkeypatch):
    decoder = Mock(wraps=json_entries.STRICT_JSON)
    monkeypatch.setattr(json_entries, "STRICT_JSON", decoder)
    rows = [{"image": "a" * 1_000_000}]
    assert outcomes(json.dumps(rows).encode(), 100) == rows
    assert sum(len(call.args[0]) for call in decoder.raw_decode.call_args_list) < 7_000_000


def test_a_first_line_that_is_a_list_does_not_hide_the_lines_after_it():
    assert outcomes(f"[1, 2]\n{LINES[0]}".encode()) == [[1, 2], ROWS[0]]


@pytest.mark.parametrize(
    ("chunk", "words"), [(b"y", "far longer"), (b"[", "nests"), (b"\0", "binary")]
)
def test_endless_input_is_refused(chunk, words):
    with pytest.raises(UsageError, match=words):
        list(read_entries(itertools.repeat(chunk * 2**18), "It"))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (gzip.compress(b"{}"), "It holds binary data .gzip.*zcat"),
        (b"%PDF-1.4\n1 0 obj", "It holds binary data .a PDF"),
        (LAYOUTS["indented list"][:-9].encode(), "not valid JSON, in entry 2"),
        (b"[{}] 7", "text follows"),
        (b"[{}] {}", "text follows"),
        (b"[{} {}]", "entry 2: a comma is missing"),
        (b"[{},]", "entry 2: Expecting value"),
        (b"[{}}", "entry 2: a comma is missing"),
        (b'[{"a": 1]]', "in entry 1"),
        (b'["a]', "entry 1: Unterminated string"),
        (b"[{}, 1", "entry 3: the list does not end"),
        (b"[{}, {'a': 1}, {}]", "not valid JSON, in entry 2"),
        (b'[{}, {"a": NaN}]', "not valid JSON, in entry 2"),
        ("{}\n{}".encode("utf-16")[:-1], "not valid UTF-16-LE: line 2"),
    ],
    ids=range(14),
)
def test_input_that_cannot_be_followed_is_named(data, words):
    with pytest.raises(UsageError, match=words):
        outcomes(data)
