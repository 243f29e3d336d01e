"""The output line: OpenAI's batch result, and under "xrun" what resuming needs to know."""

import json
import re
import secrets
import time
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from xrun.batch.rows import Row, RowError
from xrun.prompt.messages import REASONING_KEYS

if TYPE_CHECKING:
    from xrun.answer.completion import Completion

VERSION = 1

# What a terminal obeys, what some readers take for a line end, and what UTF-8 cannot hold.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True, kw_only=True)
class Job:
    """Digests that every line of one output shares. None is not known, and is not compared."""

    model: str | None = None
    weights: str | None = None
    settings: str | None = None
    input: str | None = None  # A pipe's is not known until it ends.
    shard: str | None = None


@dataclass(frozen=True)
class Result:
    row: Row
    completion: "Completion | None" = None
    problem: RowError | None = None  # beside a completion, it says why that is not whole


def judge(row: Row, completion: "Completion") -> Result:
    def flawed(code: str, message: str, kept: "Completion | None" = completion) -> Result:
        return Result(row, kept, RowError(code=code, message=f"{row.place}: {message}"))

    if completion.error:
        return flawed("generation_failed", completion.error, None)
    if completion.context_exhausted:
        fix = "Raise --max-model-len, or shorten the prompt."
    else:
        fix = "Raise max_tokens." if completion.finish_reason == "length" else "Ask again."
    if completion.unanswered:
        return flawed("no_answer", f"The output ended while the model was thinking. {fix}")
    if completion.schema_incomplete:
        return flawed("schema_incomplete", f"The answer ended before its JSON did. {fix}")
    if completion.context_exhausted:
        return flawed("context_exhausted", f"The context ended before the answer did. {fix}")
    return Result(row, completion)


def result_line(result: Result, model: str, job: Job) -> str:
    key, row, response = secrets.token_hex(12), result.row, None
    if result.completion:
        body = _chat_completion(result.completion, model, key)
        response = {"status_code": 200, "request_id": f"req_{key}", "body": body}
    line = {
        "id": f"batch_req_{key}",
        "custom_id": row.custom_id,
        "response": response,
        "error": asdict(result.problem) if result.problem else None,
        "xrun": {"version": VERSION, "row": row.number, "digest": row.digest, **asdict(job)},
    }
    text = json.dumps(line, ensure_ascii=False)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def _chat_completion(completion: "Completion", model: str, key: str) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": completion.text}
    if completion.reasoning is not None:
        message |= dict.fromkeys(REASONING_KEYS, completion.reasoning)
    if completion.tool_calls:
        message |= {"content": completion.text or None, "tool_calls": completion.tool_calls}
    usage, logprobs = completion.usage, completion.logprobs
    return {
        "id": f"chatcmpl-{key}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [
            {
                "index": 0,
                "message": message,
                "logprobs": None if logprobs is None else {"content": logprobs},
                "finish_reason": completion.finish_reason,
            }
        ],
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        },
    }
