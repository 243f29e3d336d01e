"""An answer's events as those of Anthropic's Messages."""

import json
from typing import Any

from xrun.answer.completion import Completion
from xrun.answer.events import End, Event, Reasoning, Text, ToolCall
from xrun.fields import Object
from xrun.protocols.reply import Events

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesReply:
    def __init__(self, key: str, model: str, prompt_tokens: int) -> None:
        self._key, self._blocks = key, list[dict[str, Any]]()
        self._open: str | None = None  # the type of the block that is being written
        self.body: dict[str, Any] = {
            "id": f"msg_{key}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": self._blocks,
            **dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container")),
            "usage": _usage(prompt_tokens, 0, 0),  # What is cached is known only later.
        }

    def begin(self) -> Events:
        yield {"type": "message_start", "message": self.body}

    def keep_alive(self) -> Events:
        yield {"type": "ping"}

    def take(self, event: Event) -> Events:
        match event:
            case Reasoning(text):
                yield from self._write("thinking", text, signature="")
            case Text(text):
                yield from self._write("text", text, citations=None)
            case ToolCall({"id": key, "function": function}):
                named = {"id": key, "name": function["name"], "caller": {"type": "direct"}}
                yield from self._start("tool_use", **named, input={})
                self._blocks[-1]["input"] = json.loads(function["arguments"])
                yield self._delta("input_json", partial_json=function["arguments"])
                yield from self._close()
            case End(completion):
                yield from self._end(completion)

    def fail(self, error: Object) -> Events:
        yield {"type": "error", "error": error}

    def _write(self, kind: str, text: str, **fields: Any) -> Events:
        if self._open != kind:
            yield from self._start(kind, **{kind: ""}, **fields)
        self._blocks[-1][kind] += text
        yield self._delta(kind, **{kind: text})

    def _start(self, kind: str, **fields: Any) -> Events:
        yield from self._close()
        self._open = kind
        self._blocks.append({"type": kind, **fields})
        yield self._of_block("start", content_block=self._blocks[-1])

    def _close(self) -> Events:
        if self._open == "thinking":  # It proves nothing. Clients drop a block that has none.
            self._blocks[-1]["signature"] = self._key
            yield self._delta("signature", signature=self._key)
        if self._open:
            self._open = None
            yield self._of_block("stop")

    def _end(self, completion: Completion) -> Events:
        yield from self._close()
        reason, counts = _STOP_REASONS[completion.finish_reason], completion.usage
        if completion.context_exhausted:
            reason = "model_context_window_exceeded"
        stop = completion.stop_string if reason == "end_turn" else None
        delta = {"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop}
        delta |= dict.fromkeys(("stop_details", "container"))
        usage = _usage(counts.prompt_tokens, counts.cached_tokens, counts.completion_tokens)
        self.body |= {**delta, "usage": usage}
        yield {"type": "message_delta", "delta": delta, "usage": usage}
        yield {"type": "message_stop"}

    def _delta(self, kind: str, **fields: Any) -> Object:
        return self._of_block("delta", delta={"type": f"{kind}_delta", **fields})

    def _of_block(self, stage: str, **fields: Any) -> Object:
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}


def _usage(read: int, cached: int, written: int) -> Object:
    """Clients add the three kinds of input up."""
    return {
        "input_tokens": read - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": written,
        "service_tier": "standard",
        **dict.fromkeys(
            ("cache_creation", "inference_geo", "output_tokens_details", "server_tool_use")
        ),
    }
