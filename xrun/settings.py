"""What the user asks of one answer, and how that combines with the checkpoint's defaults."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from os import PathLike
from typing import Annotated, Any

from xrun.answer.schema import check_schema
from xrun.answer.tools import Tool, check_tools, named_form, with_parameters
from xrun.engine.request import MOST_LOGPROBS
from xrun.errors import ModelError, UsageError
from xrun.fields import Flag, check_types, checked
from xrun.images.source import ImageFile
from xrun.sampling import Sampling, check_number

_SAMPLING = tuple(field.name for field in fields(Sampling))
_OVERRIDABLE = (*_SAMPLING, "do_sample", "max_new_tokens")
_FILTERS = {"top_k", "top_p", "min_p"}


def _listed(value: object) -> object:
    """A set or an array, as a sequence."""
    if isinstance(value, Iterable) and not isinstance(value, Sequence | Mapping):
        return tuple(value)
    return value


def _images(value: object) -> object:
    alone = isinstance(value, str | bytes | bytearray | PathLike | ImageFile)
    return (value,) if alone or hasattr(value, "getpixel") else value  # Pillow is slow to import.


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Generation options. A sampling setting left at None comes from the generation config."""

    system: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: Annotated[str | Sequence[str] | None, _listed] = None
    ignore_eos: Flag = False
    logprobs: int | None = None
    schema: Mapping[str, Any] | None = None
    tools: Sequence[Tool] | None = None
    tool_choice: str = "auto"
    tool_call_parser: str | None = None
    images: Annotated[Sequence[Any] | None, _images] = None  # paths, URLs, bytes or Pillow images
    fetch_images: Flag = False
    raw: Flag = False
    think: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    generation_config: str = "auto"
    override_generation_config: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        self._check_tool_choice()  # First, since OpenAI's object for it gets advice of its own.
        check_types(self)
        if self.generation_config.lower() not in ("auto", "vllm"):
            raise UsageError(
                f"--generation-config must be auto or vllm, not {self.generation_config!r}."
            )
        if unknown := sorted(set(self.override_generation_config or ()) - set(_OVERRIDABLE)):
            raise UsageError(
                f"--override-generation-config cannot set {', '.join(unknown)}.\n"
                f"It takes {', '.join(_OVERRIDABLE)}."
            )
        samples = (self.override_generation_config or {}).get("do_sample", True)
        checked("do_sample in override_generation_config", samples, Flag)
        if self.token_limit is not None:
            check_number("max_tokens", self.token_limit, 1, 2**31 - 1, whole=True)
        if not all(self.stop_strings):
            raise UsageError("--stop takes text of one character or more.")
        if self.tools is not None:
            check_tools(self.tools)
        if self.tool_call_parser is not None:
            named_form(self.tool_call_parser)
        if self.schema is not None:
            self._check_schema()
        if self.raw and (self.system is not None or self.template_variables):
            raise UsageError(
                "--raw uses no chat template, so it takes no --system, --think, --tools, "
                "--reasoning-effort or template arguments.\n"
                "Write them into the prompt, or drop --raw."
            )
        if self.logprobs is not None:
            check_number("logprobs", self.logprobs, 0, MOST_LOGPROBS, whole=True)
        Sampling(**self._chosen())  # Refuses a bad value now, before any model is loaded.

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def offered_tools(self) -> list[Tool]:
        return with_parameters(self.tools or ()) if self.tool_choice.lower() == "auto" else []

    @property
    def image_sources(self) -> tuple[object, ...]:
        return tuple(self.images or ())

    @property
    def template_variables(self) -> dict[str, Any]:
        """`think` and `reasoning_effort` win over the same variables in the template arguments."""
        variables = dict(self.chat_template_kwargs or {})
        if tools := self.offered_tools:
            variables["tools"] = tools
        if self.think is not None:
            variables["enable_thinking"] = self.think
        if self.reasoning_effort is not None:
            variables["reasoning_effort"] = self.reasoning_effort.lower()
        return variables

    @property
    def token_limit(self) -> int | None:
        if self.max_tokens is not None:
            return self.max_tokens
        return (self.override_generation_config or {}).get("max_new_tokens")

    def sampling(self, generation_config: Mapping[str, Any]) -> Sampling:
        """Explicit settings win over the overrides, and those over the checkpoint's config."""
        chosen = self._chosen()
        if self.generation_config.lower() == "vllm":
            defaults, samples = {}, True
        else:
            defaults = _sampling_values(generation_config)
            # A config that says nothing about sampling is greedy, as it is in transformers.
            tuned = bool(defaults.keys() & {"temperature", *_FILTERS})
            samples = generation_config.get("do_sample", tuned)
        # Asking for a filter is asking to sample, since it would otherwise do nothing.
        samples = samples or bool(chosen.keys() & _FILTERS)
        if not (self.override_generation_config or {}).get("do_sample", samples):
            defaults["temperature"] = 0.0
        try:
            return Sampling(**defaults | chosen)
        except UsageError as error:
            raise ModelError(
                f"The model's generation_config.json is faulty: {error}\n"
                "Set that option yourself, or ignore the file with --generation-config vllm."
            ) from error

    def _check_tool_choice(self) -> None:
        if not (isinstance(self.tool_choice, str) and self.tool_choice.lower() in ("auto", "none")):
            raise UsageError(
                f"--tool-choice must be auto or none, not {self.tool_choice!r}.\n"
                "To force one call, give the tool's parameters as the schema."
            )

    def _check_schema(self) -> None:
        check_schema(self.schema)
        if self.ignore_eos:
            raise UsageError("--ignore-eos would run past the end of the schema's JSON. Drop one.")
        # The JSON is one line, so a stop string with a line break is never met.
        if cutting := [stop for stop in self.stop_strings if "\n" not in stop]:
            raise UsageError(f"--stop {cutting[0]!r} could cut the schema's JSON short. Drop one.")
        if self.offered_tools:
            raise UsageError(
                "A schema leaves the model no way to call a tool.\n"
                "Drop the schema, or set --tool-choice none."
            )

    def _chosen(self) -> dict[str, Any]:
        overrides = dict(self.override_generation_config or {})
        if overrides.get("do_sample") is False:
            overrides["temperature"] = 0.0
        return _sampling_values(overrides) | _sampling_values(vars(self))


def _sampling_values(source: Mapping[str, Any]) -> dict[str, Any]:
    return {name: source[name] for name in _SAMPLING if source.get(name) is not None}
