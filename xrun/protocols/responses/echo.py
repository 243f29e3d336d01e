"""The settings that a response repeats. Typed clients need each of them, whatever was sent."""

from typing import Any

from xrun.fields import Object
from xrun.protocols.reading import Fields
from xrun.sampling import Sampling

_STRINGS = ("previous_response_id", "instructions", "safety_identifier", "prompt_cache_key")
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
# What the server does, whatever a request asks.
_FIXED = {"truncation": "disabled", "background": False, "service_tier": "default"}


def echo_request(given: Object) -> dict[str, Any]:
    body = Fields(given)
    reasoning = body.get("reasoning", dict)
    return {
        **{key: body.get(key, str) for key in _STRINGS},
        **{key: body.get(key, bool) is not False for key in ("store", "parallel_tool_calls")},
        **{key: body.get(key) for key in ("max_output_tokens", "max_tool_calls")},
        "metadata": body.get("metadata") or {},
        "tools": [_tool(each.values) for each in body.each("tools")],
        "tool_choice": body.get("tool_choice") or "auto",
        "reasoning": None if reasoning is None else {"effort": None, "summary": None} | reasoning,
        "text": _text(body.inner("text")),
        "top_logprobs": 0,
        **_FIXED,
    }


def echo_sampling(sampling: Sampling) -> dict[str, Any]:
    """The values that the answer is sampled with, which may be the checkpoint's."""
    return {key: getattr(sampling, key) for key in _SAMPLING}


def _tool(tool: Object) -> Object:
    if tool["type"] != "function":
        return tool
    return {"description": None, "parameters": None, "strict": False, **tool}


def _text(text: Fields) -> Object:
    form = text.get("format") or {"type": "text"}
    if form["type"] == "json_schema":
        form = {"name": "response", "description": None, "strict": True} | form
    return {key: x for key, x in text.values.items() if x is not None} | {"format": form}
