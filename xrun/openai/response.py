"""The body of a response."""

import time
from typing import Any

from xrun.answer.completion import Completion
from xrun.prompt.messages import REASONING_KEYS


def chat_completion(completion: Completion, model: str, key: str) -> dict[str, Any]:
    message = dict(completion.message)
    if completion.reasoning is not None:
        message |= dict.fromkeys(REASONING_KEYS, completion.reasoning)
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
