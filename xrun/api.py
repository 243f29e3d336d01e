"""The Python API: `load` a model, then `generate` or `stream`."""

import gc
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import fields, replace
from difflib import get_close_matches
from functools import partial
from threading import RLock
from time import perf_counter
from typing import Any

from xrun.answer.answer import Answer, Prepared
from xrun.answer.completion import Completion
from xrun.answer.events import Sink
from xrun.answer.stream import Stream
from xrun.engine.engine import Engine
from xrun.engine.loop import Loop
from xrun.errors import ErrorText, UsageError
from xrun.host import is_forked, refuse_fork
from xrun.kernels import xpu
from xrun.models.families import open_model
from xrun.options import DEFAULT_MODEL, EngineOptions
from xrun.plan import Plan
from xrun.plan import make_plan as plan_checkpoint
from xrun.progress import Progress, silent
from xrun.prompt.chat_model import ModelInfo
from xrun.prompt.encoder import PromptEncoder
from xrun.prompt.messages import Prompt
from xrun.settings import Settings

Model = str | os.PathLike[str] | None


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
        requested, open_model(requested.model, requested.revision, progress), card
    )


class LLM:
    """A model, which threads may share. Its methods' `settings` are the fields of `Settings`."""

    def __init__(self, options: EngineOptions, progress: Progress = silent) -> None:
        """Make the plan and read the tokenizer. The weights load when they are first needed."""
        refuse_fork()
        started = perf_counter()
        self.checkpoint = checkpoint = open_model(options.model, options.revision, progress)
        self.plan = plan_checkpoint(options, checkpoint)
        self._encoder = PromptEncoder(checkpoint, self.plan, options.chat_template)
        self.tokenizer, self.stop_ids = self._encoder.tokenizer, self._encoder.stop_ids
        self.load_s = perf_counter() - started
        self.options, self._progress = options, progress
        self._loop: Loop | None = None
        self._lock = RLock()  # guards loading and unloading the weights

    @property
    def loop(self) -> Loop:
        """The engine's loop. Reading this property loads the weights."""
        with self._locked():
            if self._loop and self._loop.engine.is_closed and not self._loop.is_stepping:
                self.unload_weights()
            if self._loop is None:
                started = perf_counter()
                self._loop = Loop(Engine(self.plan, self.checkpoint, self._progress))
                self.load_s += perf_counter() - started
            return self._loop

    @property
    def engine(self) -> Engine:
        return self.loop.engine

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(
            context=self.plan.max_model_len,
            vision=bool(self.plan.vision),
            description=self.plan.describe(),
            plan=self.plan.brief(),
            generation_config=self.checkpoint.generation_config,
            template=self.tokenizer.template,
            load_s=self.load_s,
        )

    def load_weights(self) -> None:
        _ = self.loop

    def unload_weights(self) -> None:
        """Free the device's memory. Open answers fail, and the next request loads again."""
        if is_forked():  # The weights belong to the parent process.
            return
        with self._locked():
            if self._loop:
                try:
                    self._loop.close("The model was unloaded during this answer. Ask again.")
                finally:
                    self._loop = None
                gc.collect()
                if self.plan.device != "cpu":
                    xpu.empty_cache()

    def enable_vision(self) -> None:
        """Plan for the vision tower. If weights were loaded without it, they are freed.

        Open answers run to their ends first, and can still be read.
        """
        with self._locked():
            if self.plan.vision:
                return
            self._encoder.images.require_support()
            if self._loop is not None:
                self._loop.drain()
            self.unload_weights()  # The new plan needs to see that memory as free.
            self.plan = plan_checkpoint(replace(self.options, vision=True), self.checkpoint)

    def generate(self, prompt: Prompt, **settings: Any) -> Completion:
        """Answer a string, or a list of messages."""
        with self.stream(prompt, **settings) as stream:
            for _ in stream.events():  # This raises the error of an answer that fails.
                pass
            return stream.wait()

    def stream(self, prompt: Prompt, **settings: Any) -> Stream:
        """Answer piece by piece. The stream's `completion` is set when it ends."""
        return self.start(self.prepare(prompt, _settings(settings)))

    def generate_many(self, prompts: Iterable[Prompt], **settings: Any) -> list[Completion]:
        """Answer prompts side by side, in order. One that fails has `error` set; the rest go on."""
        if isinstance(prompts, str):
            raise UsageError("generate_many takes a list of prompts. Use generate for one.")
        chosen = _settings(settings)
        prepared = []
        for number, prompt in enumerate(prompts, 1):
            try:
                prepared.append(self.prepare(prompt, chosen))
            except UsageError as error:
                message = ErrorText("Prompt {number}: {error}", number=number, error=error)
                raise type(error)(message, param=error.param, code=error.code) from None
        if any(each.request.images for each in prepared):
            # Enable vision first, or an earlier text prompt would load the model without its tower.
            self.enable_vision()
        with ExitStack() as stack:
            streams = [stack.enter_context(self.start(each)) for each in prepared]
            return [stream.wait() for stream in streams]

    def encode(self, prompt: Prompt, **settings: Any) -> list[int]:
        """Return the token ids that the model would get for this prompt."""
        return self.tokenize(prompt, _settings(settings))

    def check(self, prompt: Prompt, **settings: Any) -> int:
        """Validate as `stream` does, without loading weights. Return the prompt's token count."""
        return len(self.prepare(prompt, _settings(settings)).request.prompt)

    def count(self, prompt: Prompt, settings: Settings) -> int:
        """Count the prompt's tokens. Only a prompt far beyond the context is refused."""
        return len(self.tokenize(prompt, settings, self.plan.max_model_len))

    def tokenize(self, prompt: Prompt, settings: Settings, most: int | None = None) -> list[int]:
        """A prompt far beyond `most` tokens is refused before all of it is tokenized."""
        refuse_fork()
        return self._encoder.encode(prompt, settings, most).tokens

    def prepare(self, prompt: Prompt, settings: Settings) -> Prepared:
        """Template, tokenize and check a prompt for one `start` or `submit`, without locking."""
        refuse_fork()
        return self._encoder.prepare(prompt, settings, self.plan)

    def start(self, prepared: Prepared) -> Stream:
        with self._locked():
            return Stream(self._loop_for(prepared), prepared)

    def submit(self, prepared: Prepared, sink: Sink) -> Callable[[], None]:
        """The sink gets the answer's events during `step`. Return a call that cancels it."""
        with self._locked():
            loop = self._loop_for(prepared)
            return partial(loop.cancel, loop.submit(prepared.request, Answer(prepared, sink).take))

    @property
    def is_busy(self) -> bool:
        """Whether an answer is open."""
        loop = self._loop
        return loop is not None and loop.is_busy

    def step(self) -> None:
        """Run one step of the engine, for every open answer."""
        if loop := self._loop:
            loop.step()

    def _locked(self) -> AbstractContextManager[object]:
        refuse_fork()  # A fork may have inherited the lock while it was held.
        loop = self._loop
        # A sink runs inside a step, and the lock's holder may be waiting for that step.
        return nullcontext() if loop and loop.is_stepping else self._lock

    def _loop_for(self, prepared: Prepared) -> Loop:
        """The first request with an image reloads the model with its vision tower."""
        if prepared.request.images:
            self.enable_vision()
        return self.loop


def _engine_options(model: Model, options: dict[str, Any]) -> EngineOptions:
    if model is None:
        model = os.environ.get("XRUN_MODEL") or DEFAULT_MODEL
    _check_keywords(options, EngineOptions, Settings, "generate or stream")
    return EngineOptions(model=os.fspath(model), **options)


def _settings(settings: dict[str, Any]) -> Settings:
    _check_keywords(settings, Settings, EngineOptions, "load")
    return Settings(**settings)


def _check_keywords(given: Iterable[str], kind: Any, other_kind: Any, other_call: str) -> None:
    known, misplaced = ([field.name for field in fields(each)] for each in (kind, other_kind))
    for name in given:
        if name in misplaced:
            raise UsageError(f"{name} has no place in this call. Pass it to {other_call}.")
        if name not in known:
            (nearest,) = get_close_matches(name, known, n=1, cutoff=0)
            raise UsageError(f"There is no keyword {name}. The nearest is {nearest}.")
