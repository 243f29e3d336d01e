"""The benchmark against a running server. It loads no weights and needs no device."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from xrun.bench import metrics, workload
from xrun.bench.base import BaseBenchmark, plain_ids
from xrun.bench.client import BenchClient, RefusedError
from xrun.bench.dataset import BUILT_IN, read_pairs
from xrun.bench.remote_run import RemoteRun
from xrun.bench.workload import BenchOptions, BenchRequest
from xrun.errors import RunError, UsageError
from xrun.progress import Progress

SLOTS = 16
_WARM_UP_CONTEXT = 128
_INVALID = (400, 422)


class RemoteBenchmark(BaseBenchmark):
    run: RemoteRun

    def __init__(
        self,
        settings: BenchOptions,
        client: BenchClient,
        progress: Progress,
        note: Callable[[str], None],
        warn: Callable[[str], None],
        *,
        model: str | None = None,
        slots: int | None = None,
        reuse: bool = False,
    ) -> None:
        if settings.profile or settings.net_gain:
            raise UsageError("--profile and --net-gain need the engine. Drop them, or --base-url.")
        super().__init__(settings, progress)
        self._client, self._warn, self._reuse, self._sends_text = client, warn, reuse, False
        self.model, self._context = _find_model(client, model)
        self._tokenizer = _open_tokenizer(settings.tokenizer) if settings.tokenizer else None
        self._choose_samples(workload.GPU_PROMPTS, note, warn)
        self._slots = slots or min(SLOTS, len(self._samples))
        if self._context and self._longest.total_len > self._context:
            raise UsageError(
                f"{self._needs()}, but the server holds {self._context:,}.\n"
                "Start it with a longer context, or lower --input-len or --output-len."
            )
        self.run = RemoteRun(self._samples, self._arrivals())

    def describe(self) -> str:
        return f"{self.model} at {self._client.url}, {self._slots} requests at once"

    def measure(self) -> None:
        self.run = RemoteRun(self._samples, self._arrivals())
        context = min(self._context or _WARM_UP_CONTEXT, _WARM_UP_CONTEXT)
        samples = workload.warm_up_samples(self._plain_ids, self._slots, context)
        with self._progress("Warming up", len(samples), "requests") as advance:
            self._try(BenchRequest(samples[-1].prompt, 1))
            warm_up = RemoteRun(samples, [0.0] * len(samples))
            warm_up.drive(self._client, self._body, self._slots, advance)
        with self._progress("Benchmarking", len(self._samples), "requests") as advance:
            self.run.drive(self._client, self._body, self._slots, advance)
        self._warn_of_quirks()

    def result(self, status: str, detailed: bool) -> dict[str, Any]:
        return {
            **self._heading(status, self.model, self._slots),
            "base_url": self._client.url,
            "plan": None,
            "quantization": None,
            "max_model_len": self._context,
            "prefix_caching": self._reuse,
            **metrics.summarize(self.run, bytes_per_step=0),
            **(metrics.details(self.run) if detailed else {}),
        }

    def _body(self, sample: BenchRequest) -> dict[str, Any]:
        prompt: object = sample.prompt
        if self._sends_text and self._tokenizer:
            prompt = self._tokenizer.decode(sample.prompt, skip_special_tokens=True)
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": sample.output_len,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if not self._settings.stops_at_eos:
            body["ignore_eos"] = True
        if not self._reuse:  # xrun and llama.cpp read the first, and vLLM the second.
            body |= {"cache_prompt": False, "cache_salt": secrets.token_urlsafe(16)}
        return body

    def _try(self, sample: BenchRequest) -> None:
        """What would fail every request is said once, before the load."""
        try:
            chunks = list(self._client.stream(self._body(sample)))
        except RefusedError as error:
            if error.status not in _INVALID or self._sends_text:
                raise
            if not self._tokenizer:
                raise RunError(f"{error}\nIf it takes only text, give --tokenizer.") from error
            self._sends_text = True
            self._try(sample)
            self._warn("The server refuses token ids, so prompts go as text of about their length.")
            return
        if not any(chunk.get("choices") for chunk in chunks):
            raise RunError(
                f"{self._client.url}/v1/completions sent no stream of choices. Check --base-url."
            )

    def _warn_of_quirks(self) -> None:
        done = self.run.completed
        if self.run.lacks_usage:
            self._warn("The server reports no usage, so each chunk with text counts as one token.")
        elif not self._settings.stops_at_eos and (
            short := sum(trace.output_len < trace.sample.output_len for trace in done)
        ):
            self._warn(
                f"{short} of {len(done)} answers ended early, so this was a lighter load.\n"
                "The server ignores ignore_eos, or its context is too short."
            )
        if not self._reuse and (cached := sum(trace.cached for trace in done)):
            self._warn(
                f"The server took {cached:,} input tokens from its prefix cache, though asked "
                "not to.\nStart it with that cache off."
            )

    def _encode(self, text: str, framed: bool = True) -> list[int]:
        if self._tokenizer:
            return list(self._tokenizer.encode(text, verbose=False))
        # xrun's and vLLM's names, and then llama.cpp's.
        body = {"model": self.model, "prompt": text, "add_special_tokens": framed}
        body |= {"content": text, "add_special": framed}
        cause = f"{self._client.url}/tokenize gave no list of token ids."
        try:
            match self._client.ask("/tokenize", body):
                case {"tokens": list(ids)} if all(isinstance(each, int) for each in ids):
                    return ids
        except RefusedError as error:
            if error.status == 401:  # llama.cpp lists its models with no key.
                raise _as_usage(error) from error
            cause = str(error)
        raise UsageError(f"{cause}\nGive --tokenizer the model's folder or hub id.")

    @cached_property
    def _plain_ids(self) -> list[int]:
        if self._tokenizer:
            return plain_ids(self._tokenizer, len(self._tokenizer))
        # No route lists a vocabulary, so this is the part of it that some plain text uses.
        turns = (turn for pair in read_pairs(BUILT_IN) for turn in pair)
        if not (ids := {each for turn in turns for each in self._encode(turn, framed=False)}):
            raise UsageError("The server's /tokenize gave no tokens. Give --tokenizer.")
        return sorted(ids)


def _find_model(client: BenchClient, name: str | None) -> tuple[str, int | None]:
    """The name that requests use, and the context where the server tells it."""
    listed = None
    try:
        listed = client.ask("/v1/models")
    except RefusedError as error:
        if error.status not in (404, 405):
            raise _as_usage(error) from error
    with suppress(TypeError, KeyError, StopIteration):
        entry = next(x for x in listed["data"] if name in (None, x["id"]))  # type: ignore[index]
        context = entry.get("max_model_len")
        return str(entry["id"]), context if isinstance(context, int) else None
    if name is None:
        raise UsageError(
            f"{client.url}/v1/models lists no model, so this may be no OpenAI-style server.\n"
            "Check --base-url, or name the model with --model."
        )
    return name, None


def _as_usage(error: RefusedError) -> UsageError | RunError:
    return UsageError(str(error)) if error.status < 500 else RunError(str(error))


def _open_tokenizer(name: str) -> Any:
    from xrun.checkpoint import open_checkpoint
    from xrun.prompt.tokenizer import Tokenizer

    folder = Path(name).expanduser()  # It need hold no weights.
    return Tokenizer(folder if folder.is_dir() else open_checkpoint(name), name).transformers
