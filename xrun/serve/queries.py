"""The routes that generate nothing."""

import time
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response

from xrun.errors import UsageError
from xrun.fields import Object
from xrun.prompt.encoder import known_ids
from xrun.serve.errors import HttpError
from xrun.serve.service import Service
from xrun.serve.wire import json_response

_STARTED = int(time.time())
# Clients tokenize a text to cut it to the context, so it may be longer. Memory bounds it.
_MOST_TOKENS = 2**17


async def health(service: Service, http: Request) -> Response:
    """It needs no key, so it gives no cause."""
    is_well = service.is_well
    return json_response({"status": "ok" if is_well else "unavailable"}, 200 if is_well else 503)


async def metrics(service: Service, http: Request) -> Response:
    if service.stepper.fault:
        raise service.refusal()
    text = service.metrics.text(service.llm.engine.scheduler)
    return Response(text, headers={"Content-Type": CONTENT_TYPE_LATEST})


async def models(service: Service, http: Request) -> Response:
    listed = [_model(service, name) for name in service.names]
    return json_response({"object": "list", "data": listed, "has_more": False})


async def model(service: Service, http: Request) -> Response:
    if (name := http.path_params["name"]) not in service.names:
        raise HttpError(404, "There is no such model. See /v1/models.", "model_not_found", "model")
    return json_response(_model(service, name))


def _model(service: Service, name: str) -> dict[str, Any]:
    """OpenAI's fields, vLLM's and Anthropic's."""
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "xrun",
        "root": service.llm.options.model,
        "max_model_len": service.llm.plan.max_model_len,
        "type": "model",
        "display_name": name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_STARTED)),
    }


async def tokenize(service: Service, http: Request) -> Response:
    tokens = await service.in_threadpool(encode, service, await service.read_json(http))
    context = service.llm.plan.max_model_len
    return await service.respond({"count": len(tokens), "max_model_len": context, "tokens": tokens})


def encode(service: Service, body: Object) -> list[int]:
    """The ids that the model would read for this body. Call it aside."""
    llm = service.llm
    most = max(llm.plan.max_model_len, _MOST_TOKENS)
    if "messages" in body or not isinstance(text := body.get("prompt"), str):
        request = service.read_request(body)
        return llm.tokenize(request.prompts[0], request.settings, most)
    return llm.tokenizer.encode(text, most, body.get("add_special_tokens") is not False)


async def detokenize(service: Service, http: Request) -> Response:
    tokens, llm = (await service.read_json(http)).get("tokens"), service.llm
    if not (isinstance(tokens, list) and len(tokens) <= 8 * _MOST_TOKENS):
        raise UsageError(
            f"tokens must be a list of up to {8 * _MOST_TOKENS:,} ids.", param="tokens"
        )

    def decode() -> object:
        ids = known_ids(tokens, llm.plan.vocab_size, "tokens", "tokens")
        return llm.tokenizer.spell(ids)

    return await service.respond({"prompt": await service.in_threadpool(decode)})


async def tokenizer_info(service: Service, http: Request) -> Response:
    tokenizer = service.llm.tokenizer.transformers
    names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
    return json_response({name: getattr(tokenizer, name) for name in names})
