"""The protocol of each route that generates."""

from xrun.protocols.anthropic import Messages
from xrun.protocols.base import ApiProtocol
from xrun.protocols.openai import ChatCompletions, TextCompletions
from xrun.protocols.responses import Responses

PROTOCOLS: dict[str, type[ApiProtocol]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": TextCompletions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
COUNT_TOKENS = "/v1/messages/count_tokens"


def protocol_at(path: str) -> type[ApiProtocol]:
    """The protocol that spells a route's errors. It is OpenAI's for all other routes."""
    return Messages if path == COUNT_TOKENS else PROTOCOLS.get(path, ChatCompletions)
