"""What one row asks: the body of a request, bare or in the envelope of OpenAI's batch input."""

from xrun.batch.rows import EXAMPLE
from xrun.errors import UsageError
from xrun.fields import Object
from xrun.openai.request import ChatRequest, read_body
from xrun.settings import Settings

DEFAULT_MAX_TOKENS = 2048
_URL = "/v1/chat/completions"
_ENVELOPE = ("custom_id", "method", "url", "body")


def read_request(value: Object, defaults: Settings) -> ChatRequest:
    if value.get("url") not in (None, _URL, _URL.removeprefix("/v1")):
        raise UsageError(f'Only the url {_URL} is served. To continue text, add "raw": true.')
    if not isinstance(inner := value.get("body", {}), dict):
        raise UsageError(f"body must be an object, such as {EXAMPLE}.")
    body = {key: item for key, item in {**value, **inner}.items() if key not in _ENVELOPE}
    if body.get("max_tokens") is None:
        body["max_tokens"] = defaults.token_limit or DEFAULT_MAX_TOKENS
    return read_body(body, defaults)
