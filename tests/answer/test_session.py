"""Session files: what they keep, what is refused, and several runs on one file."""

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from xrun.cli.chat.session import Session
from xrun.errors import RunError, UsageError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat.json"


def exchange(question, answer="Yes."):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def add(session, messages):
    session.extend(messages)
    return session.save()


def stored(path):
    return json.loads(path.read_text())["messages"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_what_is_not_known_is_kept(path, encoding):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [
        {"role": "system", "content": "Be brief.", "name": "house"},
        {"role": "user", "content": [image, {"type": "text", "text": "café \ud83d"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "a"}, {"id": "b"}]},
        {"role": "tool", "tool_call_id": "b", "content": "3"},
    ]
    path.write_text(json.dumps({"title": "Mine", "messages": messages}), encoding)
    session = Session(path)
    assert session.unanswered_calls == [{"id": "a"}]
    add(session, exchange("Hi"))
    expected = {"version": 1, "title": "Mine", "messages": messages + exchange("Hi")}
    assert json.loads(path.read_text()) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"version": 1, "messages": [{"ro', "not valid JSON"),
        (b'{"version": 2, "turns": []}', "version 2"),
        (b'{"name": "a package", "version": "1.0"}', "its version"),
        (b"[]", "not of the form"),
        (b'{"messages": [{"role": "user"}, "Hi"]}', "message 2"),
        (b'{"messages": [{"role": "assistant", "tool_calls": 3}]}', "tool_calls"),
        pytest.param(b"[" * 10**5, "levels", id="nested"),
        (b"\x7fELF\0", "binary"),
        (b'{"messages": [],\n"title": "Gr\xc3\xbc\xc3\x9fe, caf\xe9"}', "UTF-8: line 2"),
        ('{"messages": []}'.encode("utf-16"), "not valid UTF-8"),
        (b'{"messages": [], "cleared_turns": [["Hi"]]}', "cleared message 1"),
    ],
)
def test_a_damaged_or_newer_file_is_refused_and_never_overwritten(path, content, cause):
    running = Session(path)
    path.write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        Session(path)
    with pytest.raises(UsageError, match=cause):
        add(running, exchange("Hi"))
    assert path.read_bytes() == content


def test_a_place_that_cannot_hold_a_session_is_refused_at_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for place in (tmp_path, tmp_path / "pipe", tmp_path / "absent/chat.json"):
        with pytest.raises(UsageError, match=r"regular file|no folder"):
            Session(place)


def test_a_failed_write_leaves_the_file_and_the_next_one_catches_up(path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    add(session := Session(path), exchange("One"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        with pytest.raises(RunError, match="No space"):
            add(session, exchange("Two"))
    assert (stored(path), list(path.parent.glob("*.part"))) == (exchange("One"), [])
    add(session, exchange("Three"))
    assert stored(path) == exchange("One") + exchange("Two") + exchange("Three")


def test_an_empty_file_behind_a_link_keeps_its_link_and_mode(path):
    path.touch()
    path.chmod(0o640)
    (link := path.with_name("link.json")).symlink_to(path)
    add(Session(link), exchange("Hi"))
    assert (stored(path), path.stat().st_mode & 0o777) == (exchange("Hi"), 0o640)


def test_taking_a_turn_back_spares_those_of_another_run(path):
    add(first := Session(path), exchange("One") + exchange("Two"))
    assert not add(Session(path), exchange("Theirs"))
    first.truncate(2)
    assert add(first, exchange("Two", "No."))
    assert stored(path) == exchange("One") + exchange("Theirs") + exchange("Two", "No.")


def test_an_answer_that_another_run_replaced_keeps_its_question(path):
    add(first := Session(path), exchange("One"))
    (second := Session(path)).truncate(0)
    add(second, exchange("One", "No."))
    first.truncate(0)
    first.save()
    assert stored(path) == exchange("One", "No.")


def test_runs_at_once_lose_nothing(path):
    def run(name):
        session = Session(path)
        for number in range(8):
            add(session, exchange(f"{name}{number}", name))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, "abcd"))
    messages = stored(path)
    pairs = [messages[at : at + 2] for at in range(0, len(messages), 2)]
    expected = [exchange(f"{name}{number}", name) for name in "abcd" for number in range(8)]
    assert sorted(pairs, key=lambda pair: pair[1]["content"]) == expected


def test_cleared_turns_stay_in_the_file_and_come_back_in_a_later_run(path):
    add(session := Session(path), exchange("One"))
    before = path.read_bytes()
    session.clear()
    session.save()
    assert path.read_bytes() == before
    add(session, exchange("Two"))
    session.clear()
    add(session, exchange("Three"))
    assert stored(path) == exchange("Three")
    later = Session(path)
    for expected in ("Two", "One"):
        later.truncate(0)
        later.restore_cleared()
        later.save()
        assert stored(path) == exchange(expected)
    assert path.read_bytes() == before


def test_two_runs_that_clear_lose_no_turn(path):
    add(first := Session(path), exchange("One"))
    add(second := Session(path), exchange("Two"))
    for session, question in ((second, "Three"), (first, "Four")):
        session.clear()
        add(session, exchange(question))
    assert stored(path) == exchange("Three") + exchange("Four")
    assert Session(path).cleared == [exchange("One") + exchange("Two"), exchange("One")]
