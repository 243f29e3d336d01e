"""Asks in each API through its own package, and holds every event to that package's types."""

import json
from contextlib import contextmanager

import anthropic.types
import openai.types.responses
from pydantic import TypeAdapter

from tests.release.scripted import TOOLS
from tests.serve.served import user

RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
WEATHER = TOOLS[0]["function"]
FUNCTION = {"type": "function", **WEATHER, "strict": False}
TOOL = {"name": "weather", "input_schema": WEATHER["parameters"]}
_RESPONSES_EVENT = TypeAdapter(openai.types.responses.ResponseStreamEvent)
_MESSAGES_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)


def calling(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def events(text):
    """Of a stream whose events are named as their types, which Anthropic's packages go by."""
    lines = [line for line in text.splitlines() if line.startswith(("event: ", "data: "))]
    found = [json.loads(line[6:]) for line in lines[1::2]]
    assert [line[7:] for line in lines[::2]] == [each["type"] for each in found]
    return found


def responses(served, **body):
    """The whole response, and the one that ends a stream, whose deltas add up to it."""
    body = {"model": "any", "input": "Hi"} | body
    whole = served.openai.responses.create(**body)
    yield openai.types.responses.Response.model_validate(whole.to_dict())
    with served.openai.responses.stream(**body) as stream:
        found = [_RESPONSES_EVENT.validate_python(x.to_dict(warnings=False)) for x in stream]
    assert [each.sequence_number for each in found] == list(range(len(found)))
    last = found[-1].response
    assert found[-1].type == f"response.{last.status}"
    done = [x.item for x in found if x.type == "response.output_item.done"]
    sent = {"exclude_none": True, "exclude": {"parsed_arguments"}}  # The package adds the rest.
    assert [x.model_dump(**sent) for x in done] == [x.model_dump(**sent) for x in last.output]
    for item in last.output:
        deltas = (x.delta for x in found if x.type.endswith(".delta") and x.item_id == item.id)
        text = getattr(item, "arguments", None) or getattr(item, "input", None)
        assert "".join(deltas) == (text or item.content[0].text)
    yield last


def messages(served, **body):
    """The whole message, and what the package adds up from a stream."""
    body = {"model": "any", "messages": user("Hi"), "max_tokens": 500} | body
    whole = served.anthropic.messages.create(**body)
    yield anthropic.types.Message.model_validate(whole.to_dict())
    with served.anthropic.messages.stream(**body) as stream:
        typed = [
            _MESSAGES_EVENT.validate_python(event.to_dict(warnings=False))
            for event in stream
            if event.type.startswith(("message_", "content_block_"))  # The rest are its own.
        ]
        yield stream.get_final_message()
    frame = [(x.type, getattr(x, "index", None)) for x in typed if x.type != "content_block_delta"]
    blocks = [
        (f"content_block_{stage}", index)
        for index in range(len(whole.content))
        for stage in ("start", "stop")
    ]
    ending = [("message_delta", None), ("message_stop", None)]
    assert frame == [("message_start", None), *blocks, *ending]


@contextmanager
def prompts(served):
    """Gathers the text that the model reads."""
    found, prepare = [], served.llm.prepare

    def noting(*arguments):
        prepared = prepare(*arguments)
        found.append(served.llm.tokenizer.transformers.decode(prepared.request.prompt))
        return prepared

    served.llm.prepare = noting
    try:
        yield found
    finally:
        del served.llm.prepare


def turns(*pairs):
    """As the scripted model's template writes them."""
    text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in pairs)
    return f"{text}<|im_start|>assistant\n"
