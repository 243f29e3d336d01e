"""Rewrites a history into the messages that a template can show.

Each message is rewritten from itself and its neighbours in the same turn, so a history's prompt
stays the beginning of its continuation's. Text is escaped by now, and markup added here counts.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any, Literal

from xrun.answer.completion import Message
from xrun.answer.tool_parsers import CallFormat, write_calls
from xrun.prompt.messages import REASONING_KEYS, THOUGHT_KEYS

OPEN_THOUGHT, CLOSE_THOUGHT = "<think>", "</think>"
_THOUGHT = re.compile(rf"\s*{OPEN_THOUGHT}.*{CLOSE_THOUGHT}", re.DOTALL)
# Harmony's templates would show the text beside a call as reasoning, or as the turn's answer.
_BEFORE_PREAMBLE = "<|end|><|start|>assistant<|channel|>commentary<|message|>"

Content = str | list[Any]


@dataclass(frozen=True)
class Rewrites:
    """What one template needs. The defaults change nothing."""

    content_as_parts: bool = False
    join_leading_system: bool = False
    system_in_first_question: bool = False
    late_system_as_user: bool = False
    join_same_roles: bool = False
    no_empty_answers: bool = False
    user_first: bool = False
    user_if_none: bool = False
    null_beside_calls: bool = False
    arguments_as_json: bool = False
    collections_as_json: bool = False  # each argument that is a list or an object
    short_ids: bool = False  # Nine letters or digits, and each result names its function too.
    calls_in_content: bool = False
    one_call_a_message: bool = False
    text_beside_calls: Literal["beside", "apart", "in_content"] = "beside"
    thought_with_calls: bool = False  # where the text beside them stands apart
    results_as_user: bool = False
    results_with_calls: bool = False  # as `tool_responses`, in the message that made the calls
    strays_as_user: bool = False  # results that follow no call
    answer_after_results: bool = False
    reasoning_in_content: bool = False
    # Keys of reasoning that spoil a kind of message, by that kind's `answer_kind`.
    withheld: frozenset[tuple[str, tuple[bool, bool]]] = frozenset()
    call_format: CallFormat | None = None


def rewrite(messages: Sequence[Message], how: Rewrites) -> list[Message]:
    head = leading_system(messages)
    turns = list(messages[len(head) :])
    if how.no_empty_answers:
        turns = [each for each in turns if each["role"] != "assistant" or any(answer_kind(each))]
    if how.strays_as_user:
        turns = _results_first(turns)
    if how.late_system_as_user:
        turns = [{**each, "role": "user"} if each["role"] == "system" else each for each in turns]
    if head and (how.join_leading_system or how.system_in_first_question):
        head = [_merged(head)]
    if head and how.system_in_first_question:
        asked = turns[:1] if turns and turns[0]["role"] == "user" else []
        head, turns = [], [{**_merged([*head, *asked]), "role": "user"}, *turns[len(asked) :]]
    starts_otherwise = bool(turns) and turns[0]["role"] != "user"
    has_no_user = all(each["role"] != "user" for each in turns)
    if (how.user_first and starts_otherwise) or (how.user_if_none and has_no_user):
        turns.insert(0, {"role": "user", "content": ""})
    if how.join_same_roles:
        turns = list(_alternating(turns))
    if how.call_format == "harmony":
        turns = list(_with_preambles(turns))
    turns = [
        each
        for number, (message, results) in enumerate(_with_results(turns))
        for each in _rewrite_turn(message, results, number, how)
    ]
    if how.answer_after_results:
        turns = list(_answering_results(turns))
    if how.join_same_roles:  # Again, as results may have become the user's.
        turns = list(_alternating(turns))
    return [_finished(message, how) for message in (*head, *turns)]


def leading_system(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))


def answer_kind(message: Message) -> tuple[bool, bool]:
    """Whether it has text, and whether it has calls."""
    return bool(message["content"]), "tool_calls" in message


def _results_first(turns: list[Message]) -> list[Message]:
    """A result goes before what the user said while its call was running."""
    ordered: list[Message] = []
    held: list[Message] = []
    waiting: set[str] = set()
    for message in turns:
        if message["role"] == "assistant":
            ordered += [*held, message]
            held = []
            waiting = {str(call["id"]) for call in message.get("tool_calls", ()) if call.get("id")}
        elif message["role"] == "tool" and str(message.get("tool_call_id")) in waiting:
            ordered.append(message)
        else:
            held.append(message)
    return ordered + held


def _with_preambles(turns: list[Message]) -> Iterator[Message]:
    """While a turn is open, the text beside a call goes at the end of its thought."""
    ends = (at for at, x in enumerate(turns) if x["role"] != "tool" and "tool_calls" not in x)
    last_end = max(ends, default=-1)
    for at, message in enumerate(turns):
        text = message["content"]
        if at > last_end and "tool_calls" in message and text and isinstance(text, str):
            thought = f"{message.get(REASONING_KEYS[0]) or ''}{_BEFORE_PREAMBLE}{text}".lstrip("\n")
            message = {**message, "content": "", **dict.fromkeys(REASONING_KEYS, thought)}
        yield message


def _with_results(turns: list[Message]) -> list[tuple[Message, list[Message]]]:
    grouped: list[tuple[Message, list[Message]]] = []
    for message in turns:
        if message["role"] == "tool" and grouped and "tool_calls" in grouped[-1][0]:
            grouped[-1][1].append(message)
        else:
            grouped.append((message, []))
    return grouped


def _rewrite_turn(
    message: Message, results: list[Message], number: int, how: Rewrites
) -> Iterator[Message]:
    """A message, and the results of its calls."""
    calls = message.get("tool_calls", [])
    answers, strays = _pair(calls, results)
    if how.short_ids:
        calls = [{**call, "id": _short(call.get("id"), number, n)} for n, call in enumerate(calls)]
        answers = {
            n: {"name": calls[n]["function"]["name"], **result, "tool_call_id": calls[n]["id"]}
            for n, result in answers.items()
        }
    said = {key: value for key, value in message.items() if key != "tool_calls"}
    in_content = how.calls_in_content or (said["content"] and how.text_beside_calls == "in_content")
    if message["role"] == "tool":
        strays = [message]
    elif not calls:
        yield _thinking(said, how)
    elif in_content and how.call_format:
        written = write_calls(how.call_format, [call["function"] for call in calls])
        yield _thinking({**said, "content": _joined([said["content"], written], "\n")}, how)
        # With no ids in the prompt, only their order says which call a result answers.
        yield from _results([answers[n] for n in sorted(answers)], how.results_as_user)
    else:
        yield from _calling(_thinking(said, how), calls, answers, how)
    yield from _results(strays, how.results_as_user or how.strays_as_user)


def _calling(
    said: Message, calls: Sequence[Message], answers: dict[int, Message], how: Rewrites
) -> Iterator[Message]:
    blank = {"role": said["role"], "content": ""}
    if said["content"] and how.text_beside_calls == "apart":
        if how.thought_with_calls:
            yield {**blank, "content": said["content"]}
            said = {**said, "content": ""}
        else:
            yield said
            said = blank
    numbers = range(len(calls))
    groups = [range(n, n + 1) for n in numbers] if how.one_call_a_message else [numbers]
    for group in groups:
        message = {**said, "tool_calls": [calls[n] for n in group]}
        answered = [n for n in group if n in answers]
        if how.results_with_calls and answered:
            responses = [
                {"name": calls[n]["function"]["name"], "response": answers[n]["content"]}
                for n in answered
            ]
            yield {**message, "tool_responses": responses}
        else:
            yield message
            yield from _results([answers[n] for n in answered], how.results_as_user)
        said = blank


def _pair(
    calls: Sequence[Message], results: Sequence[Message]
) -> tuple[dict[int, Message], list[Message]]:
    """Each call's result, by id or else by position, and the results that are left over."""
    places = {str(call.get("id")): n for n, call in reversed(list(enumerate(calls)))}
    answers: dict[int, Message] = {}
    unnamed = []
    for result in results:
        place = places.pop(str(result.get("tool_call_id")), None)
        if place is None:
            unnamed.append(result)
        else:
            answers[place] = result
    waiting = [n for n in range(len(calls)) if n not in answers]
    return answers | dict(zip(waiting, unnamed, strict=False)), unnamed[len(waiting) :]


def _short(given: object, *place: int) -> str:
    if isinstance(given, str) and re.fullmatch("[a-zA-Z0-9]{9}", given):
        return given
    return hashlib.sha256(ascii(given or place).encode()).hexdigest()[:9]


def _results(results: list[Message], as_user: bool) -> list[Message]:
    if not (results and as_user):
        return results
    tagged = [("<tool_response>", each["content"], "</tool_response>") for each in results]
    return [{"role": "user", "content": _joined([part for each in tagged for part in each], "\n")}]


def _thinking(message: Message, how: Rewrites) -> Message:
    reasoning = message.get(REASONING_KEYS[0])
    if not (how.reasoning_in_content and isinstance(reasoning, str)):
        return message
    if message["role"] != "assistant" or _THOUGHT.match(str(message["content"])):
        return message  # Some clients send it in both places.
    thought = "\n".join((OPEN_THOUGHT, reasoning.strip("\n"), CLOSE_THOUGHT))
    return {**message, "content": _joined([thought, message["content"]])}


def _answering_results(turns: list[Message]) -> Iterator[Message]:
    for at, message in enumerate(turns):
        if at and (turns[at - 1]["role"], message["role"]) == ("tool", "user"):
            yield {"role": "assistant", "content": ""}
        yield message


def _alternating(turns: list[Message]) -> Iterator[Message]:
    for role, run in groupby(turns, lambda each: each["role"]):
        messages = list(run)
        yield from messages if role == "tool" else [_merged(messages)]


def _merged(messages: Sequence[Message]) -> Message:
    merged = {**messages[-1], "content": _joined([each["content"] for each in messages])}
    thoughts = [each.get(REASONING_KEYS[0]) for each in messages]
    if thought := _joined([each for each in thoughts if isinstance(each, str)]):
        merged |= dict.fromkeys(REASONING_KEYS, thought)
    if calls := [call for each in messages for call in each.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    if responses := [x for each in messages for x in each.get("tool_responses", ())]:
        merged["tool_responses"] = responses
    return merged


def _joined(contents: Sequence[Content], gap: str = "\n\n") -> Content:
    """The gap also keeps the halves of a control token from meeting."""
    given = list(filter(None, contents))
    if len(texts := [each for each in given if isinstance(each, str)]) == len(given):
        return gap.join(texts)
    return [part for each in given for part in (*_parts(gap), *_parts(each))][1:]


def _parts(content: Content) -> list[Any]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _finished(message: Message, how: Rewrites) -> Message:
    finished = dict(message)
    if thought := message.get(REASONING_KEYS[0]):
        finished |= dict.fromkeys(THOUGHT_KEYS, thought)
    for key, kind in how.withheld:
        if kind == answer_kind(message):
            finished.pop(key, None)
    if how.content_as_parts:
        finished["content"] = _parts(message["content"])
    if calls := message.get("tool_calls"):
        if how.null_beside_calls and not message["content"]:
            finished["content"] = None
        if how.arguments_as_json:
            finished["tool_calls"] = [_with_json_arguments(call) for call in calls]
        elif how.collections_as_json:
            finished["tool_calls"] = [_with_json_collections(call) for call in calls]
    return finished


def _with_json_arguments(call: Message) -> Message:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _with_json_collections(call: Message) -> Message:
    arguments = {
        name: json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
        for name, value in call["function"]["arguments"].items()
    }
    return {**call, "function": {**call["function"], "arguments": arguments}}
