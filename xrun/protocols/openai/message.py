"""An answer as the message of a chat completion, in the forms that its request asked for."""

from typing import Any

from xrun.answer.completion import Call, Completion
from xrun.fields import Object
from xrun.prompt.messages import REASONING_KEYS
from xrun.protocols.openai.parts import custom_input
from xrun.protocols.openai.request import ChatRequest


def reply_message(request: ChatRequest, completion: Completion) -> dict[str, Any]:
    message = {"role": "assistant", "content": completion.message["content"], "refusal": None}
    if completion.tool_calls:
        message["tool_calls"] = [reply_call(request, call) for call in completion.tool_calls]
    if completion.reasoning is not None:
        message |= reply_reasoning(request, completion.reasoning)
    return message


def reply_reasoning(request: ChatRequest, text: str) -> dict[str, Any]:
    return dict.fromkeys(REASONING_KEYS, text) if request.include_reasoning else {}


def reply_call(request: ChatRequest, call: Call) -> Object:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if name not in request.custom_tools:
        return call
    custom = {"name": name, "input": custom_input(arguments)}
    return {"id": call["id"], "type": "custom", "custom": custom}
