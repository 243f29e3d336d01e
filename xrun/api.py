"""The Python API: `load` a model, then `generate` or `stream`."""

import gc
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from functools import wraps
from threading import RLock
from time import perf_counter
from typing import Any, TypeVar, cast

import torch

from xrun.answer.calls import CallReader
from xrun.answer.completion import Answer, Completion
from xrun.answer.constraint import SchemaConstraint
from xrun.answer.reasoning import Splitter, Tags, find_tags, may_reason
from xrun.answer.stream import Dispatcher, Stream
from xrun.answer.tools import choose_form
from xrun.answer.vocabulary import Vocabulary
from xrun.checkpoint import open_checkpoint
from xrun.engine.engine import Engine
from xrun.engine.request import Request
from xrun.errors import RunError, UsageError
from xrun.host import is_forked, refuse_fork
from xrun.images.parts import attach
from xrun.images.source import ImageFile
from xrun.options import DEFAULT_MODEL, EngineOptions
from xrun.plan import Plan
from xrun.plan import make_plan as plan_checkpoint
from xrun.progress import Progress, silent
from xrun.prompt.images import ImagePrompts, too_long
from xrun.prompt.messages import Message, Prompt, to_messages
from xrun.prompt.tokenizer import Tokenizer
from xrun.settings import Settings

Model = str | os.PathLike[str] | None
_Method = TypeVar("_Method", bound=Callable[..., Any])


def load(model: Model = None, *, progress: Progress = silent, **options: Any) -> "LLM":
    """Load a folder or a hub id. `options` are the fields of `EngineOptions`."""
    llm = LLM(_engine_options(model, options), progress)
    llm.load_weights()
    return llm


def make_plan(
    model: Model = None, *, card: str | None = None, progress: Progress = silent, **options: Any
) -> Plan:
    """Return the plan that `load` would follow here, or on a `card`. No weights are read."""
    requested = _engine_options(model, options)
    return plan_checkpoint(
        requested, open_checkpoint(requested.model, requested.revision, progress), card
    )


def _locked(method: _Method) -> _Method:
    @wraps(method)
    def call(self: "LLM", *arguments: Any, **keywords: Any) -> Any:
        refuse_fork()  # A fork may have inherited the lock while it was held.
        with self._lock:
            return method(self, *arguments, **keywords)

    return cast("_Method", call)


@dataclass(frozen=True)
class _Encoded:
    tokens: list[int]
    unexpanded: list[int]  # with one token for each image
    messages: list[Message] | None  # as the template reads them; None for a raw prompt
    files: list[ImageFile]
    starts: list[int]  # of each page's tokens


class LLM:
    """A model, which threads may share. Its methods' `settings` are the fields of `Settings`."""

    def __init__(self, options: EngineOptions, progress: Progress = silent) -> None:
        """Make the plan and read the tokenizer. The weights load when they are first needed."""
        refuse_fork()
        started = perf_counter()
        self.checkpoint = checkpoint = open_checkpoint(options.model, options.revision, progress)
        self.plan = plan_checkpoint(options, checkpoint)
        self.tokenizer = Tokenizer(checkpoint.folder, checkpoint.name, self.plan.image_token_id)
        self.stop_ids = self.tokenizer.stop_ids(checkpoint.config, checkpoint.generation_config)
        self._vocabulary = Vocabulary(self.tokenizer, self.plan.vocab_size, self.stop_ids)
        self.load_s = perf_counter() - started
        self._images = ImagePrompts(checkpoint, self.plan)
        self.options, self._progress = options, progress
        self._dispatcher: Dispatcher | None = None
        self._lock = RLock()  # over loading and over preparing a prompt, but never over a step

    @property
    def engine(self) -> Engine:
        return self._loaded().engine

    def load_weights(self) -> None:
        self._loaded()

    def unload_weights(self) -> None:
        """Free the device's memory. Open answers fail, and the next request loads again."""
        if not is_forked():  # They are the parent's.
            self._unload()

    @_locked
    def _unload(self) -> None:
        if self._dispatcher is not None:
            self._dispatcher.close("The model was unloaded during this answer. Ask again.")
            self._dispatcher = None
            gc.collect()
            if self.plan.device != "cpu":
                torch.xpu.empty_cache()

    @_locked
    def enable_vision(self) -> None:
        """Plan for the vision tower. If weights were loaded without it, they are freed.

        Open answers run to their ends first, and can still be read.
        """
        if self.plan.vision:
            return
        self._images.require_support()
        if self._dispatcher is not None:
            self._dispatcher.finish_all()
        self.unload_weights()  # The new plan counts on their memory.
        self.plan = plan_checkpoint(replace(self.options, vision=True), self.checkpoint)

    def generate(self, prompt: Prompt, **settings: Any) -> Completion:
        """Answer a string, or a list of messages."""
        with self.stream(prompt, **settings) as stream:
            completion = stream.wait()
        if completion.error:
            raise RunError(completion.error)
        return completion

    def stream(self, prompt: Prompt, **settings: Any) -> Stream:
        """Answer piece by piece. The stream's `completion` is set when it ends."""
        chosen = _settings(settings)
        return self._start(self._request(prompt, chosen), chosen)

    def generate_many(self, prompts: Iterable[Prompt], **settings: Any) -> list[Completion]:
        """Answer prompts side by side, in order. One that fails has `error` set; the rest go on."""
        if isinstance(prompts, str):
            raise UsageError("generate_many takes a list of prompts. Use generate for one.")
        chosen = _settings(settings)
        requests = []
        for number, prompt in enumerate(prompts, 1):
            try:
                requests.append(self._request(prompt, chosen))
            except UsageError as error:
                raise UsageError(f"Prompt {number}: {error}") from error
        if any(request.images for request in requests):
            self.enable_vision()
        with ExitStack() as stack:
            streams = [stack.enter_context(self._start(request, chosen)) for request in requests]
            return [stream.wait() for stream in streams]

    @_locked
    def encode(self, prompt: Prompt, **settings: Any) -> list[int]:
        """Return the token ids that the model would read for this prompt."""
        return self._encode(prompt, _settings(settings)).tokens

    def check(self, prompt: Prompt, **settings: Any) -> int:
        """Refuse what `stream` would, without loading weights. Return the prompt's token count."""
        return len(self._request(prompt, _settings(settings)).prompt)

    def _encode(self, prompt: Prompt, settings: Settings) -> _Encoded:
        messages, fetch = None, settings.fetch_images
        if not settings.raw:
            self._call_reader(settings)  # Refuses tools that this template cannot serve.
            messages = attach(to_messages(prompt, settings.system), settings.image_sources)
            messages, files = self._images.extract(messages, fetch)
            tokens = self.tokenizer.encode_chat(messages, settings.template_variables)
        elif isinstance(prompt, str):
            files = [self._images.read(source, fetch) for source in settings.image_sources]
            tokens = self.tokenizer.encode(prompt)
        else:
            raise UsageError("A raw prompt is a string. Messages need the chat template.")
        expanded, starts = self._images.expand(tokens, files, settings.raw)
        return _Encoded(expanded, tokens, messages, files, starts)

    def _boundary(self, encoded: _Encoded, settings: Settings) -> int | None:
        """How many tokens stand before the assistant's turn."""
        if encoded.messages is None:
            return None
        short, variables = encoded.unexpanded, settings.template_variables
        boundary = self.tokenizer.boundary(short, encoded.messages, variables)
        return self._images.expanded_length(short[:boundary], encoded.files)

    @_locked
    def _request(self, prompt: Prompt, settings: Settings) -> Request:
        encoded = self._encode(prompt, settings)
        tokens = encoded.tokens
        # The engine refuses this too, but only once the weights are downloaded and loaded.
        if len(tokens) >= self.plan.max_model_len:
            raise too_long(self.plan, len(tokens), len(encoded.starts))
        boundary = self._boundary(encoded, settings)
        return Request(
            prompt=tuple(tokens),
            images=self._images.images(encoded.files, encoded.starts),
            boundary=boundary,
            sampling=settings.sampling(self.checkpoint.generation_config),
            max_tokens=settings.token_limit,
            stop_ids=frozenset() if settings.ignore_eos else self.stop_ids,
            constraint=self._constraint(settings, tokens, boundary),
            logprobs=settings.logprobs,
        )

    def _tags(self, prompt: Sequence[int], boundary: int | None) -> Tags | None:
        # A raw prompt has no turns, and its continuation is given as it comes.
        return None if boundary is None else find_tags(self.tokenizer, prompt, boundary)

    def _constraint(
        self, settings: Settings, prompt: Sequence[int], boundary: int | None
    ) -> SchemaConstraint | None:
        if settings.schema is None:
            return None
        tags = self._tags(prompt, boundary)
        if tags and not may_reason(self.tokenizer, tags, prompt[boundary:]):
            tags = None
        return SchemaConstraint(self._vocabulary, settings.schema, tags)

    def _call_reader(self, settings: Settings) -> CallReader | None:
        if not (tools := settings.offered_tools):
            return None
        form = choose_form(self.tokenizer.template, settings.tool_call_parser, self.tokenizer.name)
        return CallReader(form, tools)

    @_locked
    def _start(self, request: Request, settings: Settings) -> Stream:
        vocabulary = None if request.logprobs is None else self._vocabulary.ready()
        if request.images:
            self.enable_vision()
        dispatcher = self._loaded()
        tags = self._tags(request.prompt, request.boundary)
        splitter = Splitter(self.tokenizer, settings.stop_strings, tags)
        method = self.plan.speculation.method if self.plan.speculation else None
        answer = Answer(
            splitter,
            len(request.prompt),
            method,
            self.plan.drafts,
            reader=self._call_reader(settings),
            constraint=cast("SchemaConstraint | None", request.constraint),
            vocabulary=vocabulary,
        )
        return Stream(dispatcher, dispatcher.add(request, answer), answer)

    @_locked
    def _loaded(self) -> Dispatcher:
        if self._dispatcher is not None and self._dispatcher.engine.is_closed:
            self.unload_weights()
        if self._dispatcher is None:
            started = perf_counter()
            self._dispatcher = Dispatcher(Engine(self.plan, self.checkpoint, self._progress))
            self.load_s += perf_counter() - started
        return self._dispatcher


def _engine_options(model: Model, options: dict[str, Any]) -> EngineOptions:
    if model is None:
        model = os.environ.get("XRUN_MODEL") or DEFAULT_MODEL
    _check_keywords(options, EngineOptions, Settings, "generate or stream")
    return EngineOptions(model=os.fspath(model), **options)


def _settings(settings: dict[str, Any]) -> Settings:
    _check_keywords(settings, Settings, EngineOptions, "load")
    return Settings(**settings)


def _check_keywords(given: Iterable[str], kind: Any, other_kind: Any, other_call: str) -> None:
    known = [field.name for field in fields(kind)]
    for name in given:
        if name in (field.name for field in fields(other_kind)):
            raise UsageError(f"{name} has no place in this call. Pass it to {other_call}.")
        if name not in known:
            (nearest,) = get_close_matches(name, known, n=1, cutoff=0)
            raise UsageError(f"There is no keyword {name}. The nearest is {nearest}.")
