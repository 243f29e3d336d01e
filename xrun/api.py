"""The Python API: `load` a model, then `generate` or `stream`."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from xrun.checkpoint import open_checkpoint
from xrun.engine.loop import Engine
from xrun.engine.request import Request
from xrun.errors import RunError, UsageError
from xrun.options import DEFAULT_MODEL, EngineOptions
from xrun.plan import Plan
from xrun.plan import make_plan as plan_checkpoint
from xrun.progress import Progress, silent
from xrun.text.completion import Answer, Completion
from xrun.text.messages import Prompt, to_messages
from xrun.text.settings import Settings
from xrun.text.stream import Dispatcher, Stream
from xrun.text.tokenizer import Tokenizer

Model = str | os.PathLike[str] | None


def load(model: Model = None, *, progress: Progress = silent, **options: Any) -> "LLM":
    """Load a folder or a hub id. `options` are the fields of `EngineOptions`."""
    llm = LLM(_engine_options(model, options), progress)
    llm.load_weights()
    return llm


def make_plan(model: Model = None, *, progress: Progress = silent, **options: Any) -> Plan:
    """Return the plan that `load` would follow, without reading or downloading any weights."""
    wishes = _engine_options(model, options)
    return plan_checkpoint(wishes, open_checkpoint(wishes.model, wishes.revision, progress))


class LLM:
    """A model, for use from one thread. Its methods' `settings` are the fields of `Settings`."""

    def __init__(self, options: EngineOptions, progress: Progress = silent) -> None:
        """Make the plan and read the tokenizer. The weights load when they are first needed."""
        started = perf_counter()
        self.checkpoint = checkpoint = open_checkpoint(options.model, options.revision, progress)
        self.plan = plan_checkpoint(options, checkpoint)
        self.tokenizer = Tokenizer(checkpoint.folder, checkpoint.name)
        self.stop_ids = self.tokenizer.stop_ids(checkpoint.config, checkpoint.generation_config)
        self.load_s = perf_counter() - started
        self._progress = progress
        self._dispatcher: Dispatcher | None = None

    @property
    def engine(self) -> Engine:
        return self._loaded().engine

    def load_weights(self) -> None:
        self._loaded()

    def generate(self, prompt: Prompt, **settings: Any) -> Completion:
        """Answer a string, or a list of messages."""
        with self.stream(prompt, **settings) as stream:
            completion = stream.wait()
        if completion.error:
            raise RunError(completion.error)
        return completion

    def stream(self, prompt: Prompt, **settings: Any) -> Stream:
        """Answer piece by piece. The stream's `completion` is set when it ends."""
        chosen = Settings(**settings)
        return self._start(self._request(prompt, chosen), chosen.stop_strings)

    def generate_many(self, prompts: Iterable[Prompt], **settings: Any) -> list[Completion]:
        """Answer prompts side by side, in order. One that fails has `error` set; the rest go on."""
        if isinstance(prompts, str):
            raise UsageError("generate_many takes a list of prompts. Use generate for one.")
        chosen = Settings(**settings)
        requests = []
        for number, prompt in enumerate(prompts, 1):
            try:
                requests.append(self._request(prompt, chosen))
            except UsageError as error:
                raise UsageError(f"Prompt {number}: {error}") from error
        with ExitStack() as stack:
            streams = [
                stack.enter_context(self._start(request, chosen.stop_strings))
                for request in requests
            ]
            return [stream.wait() for stream in streams]

    def encode(self, prompt: Prompt, **settings: Any) -> list[int]:
        """Return the token ids that the model would read for this prompt."""
        return self._encode(prompt, Settings(**settings))

    def _encode(self, prompt: Prompt, settings: Settings) -> list[int]:
        if not settings.raw:
            messages = to_messages(prompt, settings.system)
            return self.tokenizer.encode_chat(messages, settings.template_variables)
        if not isinstance(prompt, str):
            raise UsageError("A raw prompt is a string. Messages need the chat template.")
        return self.tokenizer.encode(prompt)

    def _request(self, prompt: Prompt, settings: Settings) -> Request:
        tokens = self._encode(prompt, settings)
        # The engine refuses this too, but only once the weights are downloaded and loaded.
        if len(tokens) >= self.plan.max_model_len:
            raise self.plan.too_long(len(tokens))
        return Request(
            prompt=tuple(tokens),
            sampling=settings.sampling(self.checkpoint.generation_config),
            max_tokens=settings.token_limit,
            stop_ids=frozenset() if settings.ignore_eos else self.stop_ids,
        )

    def _start(self, request: Request, stops: Sequence[str]) -> Stream:
        dispatcher = self._loaded()
        answer = Answer(self.tokenizer, len(request.prompt), stops)
        return Stream(dispatcher, dispatcher.add(request, answer), answer)

    def _loaded(self) -> Dispatcher:
        if self._dispatcher is None:
            started = perf_counter()
            self._dispatcher = Dispatcher(Engine(self.plan, self.checkpoint, self._progress))
            self.load_s += perf_counter() - started
        return self._dispatcher


def _engine_options(model: Model, options: dict[str, Any]) -> EngineOptions:
    if model is None:
        model = os.environ.get("XRUN_MODEL") or DEFAULT_MODEL
    return EngineOptions(model=os.fspath(model), **options)
