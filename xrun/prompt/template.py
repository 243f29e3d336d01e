"""A chat template. What the client sent reaches the model in its own form, or the user is told."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from xrun.answer.completion import Message
from xrun.answer.tool_parsers import CallFormat, choose_call_format
from xrun.errors import ModelError, TooLongError, UsageError, first_line, warn_about_prompt
from xrun.prompt.history import Rewrites, answer_kind, rewrite
from xrun.prompt.messages import REASONING_KEYS
from xrun.prompt.probe import CALL, EFFORTS, OFF, TOOL_NAME, Probe
from xrun.prompt.rendering import render
from xrun.prompt.turns import as_the_model_writes

# Arguments of transformers' renderer, which would never reach the template as variables.
_RESERVED = frozenset(
    {"conversation", "conversations", "messages", "chat_template", "tokenize"}
    | {"add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"}
)
_REASONING = REASONING_KEYS[0]
_PROBED_ITEMS = 4
_MOST_NAMED = 3
_REPLACE = "--chat-template FILE replaces a faulty template."
_TEXT = {"text": {"type": "string", "description": "A text."}}
_PARAMETERS = {"type": "object", "properties": _TEXT, "required": ["text"]}
_FUNCTION = {"name": TOOL_NAME, "description": "A tool.", "parameters": _PARAMETERS}


class ChatTemplate:
    def __init__(
        self,
        sources: str | Mapping[str, str] | None,
        tokens: Mapping[str, Any],
        model: str,
        file: str | None = None,
    ) -> None:
        """`tokens` are the special tokens by name. `file` is that of --chat-template."""
        self._sources = {"default": sources} if isinstance(sources, str) else dict(sources or {})
        self._tokens, self._model = tokens, model
        self._label = f"The chat template in {file}" if file else f"The chat template of {model}"
        self.source = "\n".join(self._sources.values())

    def reads(self, word: str) -> bool:
        """Whether a thinking variable changes the prompt. Other words are sought in the source."""
        if self.source and word == "enable_thinking":
            return self._probe({}).switches_thinking or _has_only_off(self._probe({}))
        if self.source and word == "reasoning_effort":
            has_levels = any(self._probe(x).efforts for x in ({}, {"enable_thinking": True}))
            return has_levels or self._probe({}).thinks_only_if_asked
        return word in self.source

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        opening: bool,
        parser: str | None = None,
    ) -> str:
        """Without the `opening` of an answer this is no prompt, so nobody is told of losses."""
        from jinja2 import TemplateSyntaxError

        if not self.source:
            raise UsageError(
                f"{self._model} has no chat template, so it is probably a base model.\n"
                "Use --raw to continue plain text, choose an instruction-tuned model, or give one "
                "with --chat-template FILE. "
                "For a Mistral folder with tekken.json, `pip install mistral-common` gives one."
            )
        if reserved := sorted(_RESERVED & variables.keys()):
            raise UsageError(f"The chat template's arguments cannot set {', '.join(reserved)}.")
        source = self._chosen(variables)
        try:
            variables = self._with_known_effort(variables)
            probe = self._probe(variables, parser)
            how, lost = _rewrites(probe, messages)
            shown = variables
            if isinstance(tools := variables.get("tools"), list | tuple) and tools:
                fitted = probe.tools.fit(tools)
                shown = {**variables, "tools": fitted.tools}
                lost += [f"a part of the tool {name!r}" for name in fitted.lost[:_MOST_NAMED]]
            text = render(source, rewrite(messages, how), {**self._tokens, **shown}, opening)
        except TemplateSyntaxError as error:
            raise ModelError(
                f"{self._label} is damaged at line {error.lineno}: "
                f"{error.message}\nFetch the model again, give --chat-template FILE, or use --raw."
            ) from error
        except TooLongError:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            raise self._refusal(error, messages, variables) from error
        if opening:
            if not _shows_tools(text, variables):
                lost = [each for each in lost if "the tool " not in each] + ["the tools"]
            self._tell([*lost, *probe.left_out(messages, how)])
            if probe.misplaces_answers and any(x["role"] == "assistant" for x in messages):
                warn_about_prompt(f"{self._label} shows past answers as reasoning. {_REPLACE}")
        return as_the_model_writes(text, how.call_format)

    def _tell(self, lost: Sequence[str]) -> None:
        if CALL in lost:
            raise UsageError(
                f"{self._label} would leave out the tool calls in the "
                "messages.\nChoose a model that calls tools, or write the calls as text."
            )
        for part in lost:
            warning = f"{self._label} leaves out {part}"
            warn_about_prompt(f"{warning}, which the model will not see.")

    def _refusal(
        self, error: Exception, messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> UsageError:
        fix = "Change the messages, --system or --default-chat-template-kwargs."
        if any(isinstance(message.get("content"), list) for message in messages):
            fix += " Images need a user's message, and a template that shows them."
        if variables.get("tools"):
            fix += " It may also be unable to show one of the tools."
        if "reasoning_effort" in variables and "effort" in str(error).lower():
            fix = "Give --reasoning-effort a level that the template knows, or leave it out."
        return UsageError(
            f"{self._label} refused the request: {first_line(error)}\n{fix} {_REPLACE}"
        )

    def _with_known_effort(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        effort = variables.get("reasoning_effort")
        thinking_is_off = effort is None and variables.get("enable_thinking") is False
        if effort == OFF or (thinking_is_off and _has_only_off(self._probe(variables))):
            effort = "none"
        if effort not in EFFORTS:
            return variables
        others = {name: value for name, value in variables.items() if name != "reasoning_effort"}
        probe = self._probe(others)
        if effort == "none" and effort not in probe.efforts and probe.switches_thinking:
            others = {"enable_thinking": False, **others}
        elif not probe.efforts and probe.thinks_only_if_asked:
            others = {"enable_thinking": True, **others}
        # Of two that are as near, the higher is the safer for the answer.
        levels = sorted(map(EFFORTS.index, probe.efforts or [effort]), reverse=True)
        nearest = min(levels, key=lambda level: abs(level - EFFORTS.index(effort)))
        return others | {"reasoning_effort": probe.efforts.get(EFFORTS[nearest], EFFORTS[nearest])}

    def _chosen(self, variables: Mapping[str, Any]) -> str:
        """As in transformers, but a lone template serves under any name."""
        names = ("tool_use", "default") if variables.get("tools") else ("default", "tool_use")
        for name in (*names, *(self._sources if len(self._sources) == 1 else ())):
            if name in self._sources:
                return self._sources[name]
        raise ModelError(
            f"{self._model} has the chat templates {', '.join(self._sources)}, and no default.\n"
            "Choose one with --chat-template FILE."
        )

    def _probe(self, variables: Mapping[str, Any], parser: str | None = None) -> Probe:
        form = None
        with suppress(UsageError):  # Only a history with calls needs it, and is then refused.
            form = choose_call_format(self.source, parser, self._model)
        # One tool stands for any, so that each new list of tools needs no new probe.
        tools = {"tools": [{"type": "function", "function": _FUNCTION}]}
        # A probe renders many times, so it gets only the beginning of a list such as `documents`.
        short = {key: x[:_PROBED_ITEMS] for key, x in variables.items() if isinstance(x, list)}
        probed = {**self._tokens, **variables, **short, **(tools if variables.get("tools") else {})}
        return _probe(self._chosen(variables), json.dumps(probed, default=str, skipkeys=True), form)


@lru_cache(maxsize=32)
def _probe(source: str, spelt_variables: str, form: CallFormat | None) -> Probe:
    variables = json.loads(spelt_variables)

    def run(messages: Sequence[Message], more: Mapping[str, Any]) -> str:
        return render(source, messages, {**variables, **more}, opening=True)

    return Probe(run, source, bool(variables.get("tools")), form)


def _rewrites(probe: Probe, messages: Sequence[Message]) -> tuple[Rewrites, list[str]]:
    """What this history needs, and what will be lost even so."""
    thoughts = [each[_REASONING] for each in messages if _REASONING in each]
    if not thoughts:
        return probe.rewrites, []
    how = probe.reasoning_rewrites
    if probe.decides_on_reasoning:
        only_thought = (x.get(_REASONING) for x in messages if not any(answer_kind(x)))
        return how, ["past reasoning"] if how.no_empty_answers and any(only_thought) else []
    if probe.thinks:
        return replace(how, reasoning_in_content=not probe.closes_thoughts(messages)), []
    return how, ["past reasoning"] if any(thoughts) else []


def _has_only_off(probe: Probe) -> bool:
    """Whether the effort none is the template's one way to switch thinking off."""
    return not probe.switches_thinking and "none" in probe.efforts


def _shows_tools(text: str, variables: Mapping[str, Any]) -> bool:
    match variables.get("tools"):
        case [{"function": {"name": str(name)}}, *_]:
            return name in text
    return True
