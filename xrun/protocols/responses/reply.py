"""An answer's events as those of OpenAI's Responses."""

import secrets
import time
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from xrun.answer.completion import Call, Completion
from xrun.answer.events import End, Event, Reasoning, Text, ToolCall
from xrun.fields import Object
from xrun.protocols.openai.parts import custom_input
from xrun.protocols.reply import Events
from xrun.protocols.responses.request import Origin

OVERFLOW = "context_length_exceeded"


class ResponsesReply:
    def __init__(
        self,
        model: str,
        echo: Object,
        origins: Mapping[str, Origin],
        closing: int | None,
        keep: Callable[[Object], None],
    ) -> None:
        """`closing` is the token that ends the model's reasoning.

        `keep` gets the response before its last event, on which a client may go on at once.
        """
        self._origins, self._closing, self._keep = origins, closing, keep
        self._numbers, self._output = count(), list[dict[str, Any]]()
        self._open: dict[str, Any] | None = None  # the part that is being written
        self.body: dict[str, Any] = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **echo,
        }

    def begin(self) -> Events:
        yield self._event("created", response=self.body)
        yield from self.keep_alive()

    def keep_alive(self) -> Events:
        """Codex does not count a comment."""
        yield self._event("in_progress", response=self.body)

    def take(self, event: Event) -> Events:
        match event:
            case Reasoning(text):
                yield from self._write("reasoning_text", text)
            case Text(text):
                yield from self._write("output_text", text)
            case ToolCall(call):
                yield from self._close()
                yield from self._call(call)
            case End(completion):
                yield from self._end(completion)

    def fail(self, error: Object) -> Events:
        """OpenAI's packages raise for the first event's `error`, and Codex reads the second."""
        yield {**error, "type": "error", "error": error, "sequence_number": next(self._numbers)}
        # The response takes only a few codes, and clients retry a server_error.
        codes = {OVERFLOW: OVERFLOW, "limit_exceeded": "invalid_prompt"}
        code = codes.get(error["code"], "server_error")
        yield self._finish("failed", error={"code": code, "message": error["message"]})

    def _write(self, kind: str, text: str) -> Events:
        if not (self._open and self._open["type"] == kind):
            yield from self._close()
            self._open = {"type": kind, "text": ""}
            if kind == "output_text":
                self._open |= {"annotations": [], "logprobs": []}
                yield self._add("msg", type="message", role="assistant", content=[])
            else:
                yield self._add("rs", type="reasoning", summary=[], content=[])
            self._output[-1]["content"].append(self._open)
            yield self._of_item("content_part.added", content_index=0, part=self._open)
        self._open["text"] += text
        yield self._of_text(kind, "delta", delta=text)

    def _close(self, status: str = "completed") -> Events:
        if part := self._open:
            self._open = None
            yield self._of_text(part["type"], "done", text=part["text"])
            yield self._of_item("content_part.done", content_index=0, part=part)
            yield self._done(status)

    def _call(self, call: Call) -> Events:
        name, text = call["function"]["name"], call["function"]["arguments"]
        origin = self._origins.get(name, Origin(name))  # The server's --tools have none.
        prefix, kind, key = "fc", "function_call", "arguments"
        if origin.is_custom:
            prefix, kind, key, text = "ctc", "custom_tool_call", "input", custom_input(text)
        named = {"name": origin.name} | ({"namespace": x} if (x := origin.namespace) else {})
        yield self._add(prefix, type=kind, call_id=call["id"], **named, **{key: ""})
        self._output[-1][key] = text
        yield self._of_item(f"{kind}_{key}.delta", delta=text)
        yield self._of_item(f"{kind}_{key}.done", name=origin.name, **{key: text})
        yield self._done("completed")

    def _end(self, completion: Completion) -> Events:
        is_cut = completion.finish_reason == "length"
        yield from self._close("incomplete" if is_cut else "completed")
        self.body["usage"] = self._usage(completion)
        if completion.context_exhausted:
            # No reason for "incomplete" says this, and an agent must shorten its history.
            tokens = self.body["usage"]["total_tokens"]
            message = (
                f"This model's maximum context length is {tokens} tokens, and the answer reached "
                "it. Shorten the input, or start the server with a larger --max-model-len."
            )
            yield self._finish("failed", error={"code": OVERFLOW, "message": message})
        elif is_cut:
            yield self._finish("incomplete", incomplete_details={"reason": "max_output_tokens"})
        else:
            yield self._finish("completed", completed_at=int(time.time()))

    def _usage(self, completion: Completion) -> Object:
        usage, tokens = completion.usage, completion.token_ids
        thought = next((n for n, x in enumerate(tokens, 1) if x == self._closing), len(tokens))
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {
                "reasoning_tokens": 0 if completion.reasoning is None else thought
            },
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _add(self, prefix: str, **fields: Any) -> Object:
        index = len(self._output)
        item = {"id": _new_id(prefix), "status": "in_progress", **fields}
        self._output.append(item)
        return self._event("output_item.added", output_index=index, item=item)

    def _done(self, status: str) -> Object:
        (item := self._output[-1])["status"] = status
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _finish(self, status: str, **fields: Any) -> Object:
        self.body |= {"status": status, **fields}
        self._keep(self.body)
        return self._event(status, response=self.body)

    def _of_text(self, kind: str, stage: str, **fields: Any) -> Object:
        fields |= {"logprobs": []} if kind == "output_text" else {}
        return self._of_item(f"{kind}.{stage}", content_index=0, **fields)

    def _of_item(self, kind: str, **fields: Any) -> Object:
        index = len(self._output) - 1
        return self._event(kind, item_id=self._output[index]["id"], output_index=index, **fields)

    def _event(self, kind: str, **fields: Any) -> Object:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _new_id(prefix: str) -> str:
    """Whoever has an id can read what is stored under it, so none follows from another."""
    return f"{prefix}_{secrets.token_hex(16)}"
