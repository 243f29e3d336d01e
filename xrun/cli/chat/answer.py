"""Printing one answer, as a stream of text or as one JSON object."""

from contextlib import closing
from dataclasses import asdict
from typing import Any, Literal

from xrun.answer.acceptance import DraftStats
from xrun.answer.completion import Completion, verdict
from xrun.cli.terminal import Terminal
from xrun.prompt.chat_model import ChatModel, ChatStream, ModelInfo

OutputStyle = Literal["text", "markdown", "json"]
# Show a prefill progress bar only if this many prompt tokens remain after the first step.
_WORTH_A_BAR = 64


def print_answer(llm: ChatModel, stream: ChatStream, terminal: Terminal, form: OutputStyle) -> None:
    """Stream an answer to the terminal. If it failed or is invalid, raise after printing it."""
    if form == "markdown":  # The Markdown renderer is slow to import, so import it only here.
        from xrun.cli.chat.live import LiveMarkdown

    output = LiveMarkdown(terminal) if form == "markdown" else terminal
    with closing(stream):
        try:
            _show_prefill(stream, terminal)
            for text, is_reasoning in stream.pieces():
                if is_reasoning:
                    terminal.write_reasoning(text)
                elif form != "json":
                    terminal.end_reasoning()
                    output.write(text)
        finally:
            terminal.end_reasoning()
            output.end_line()
            if form == "json" and stream.completion:
                terminal.write_json(_to_json(llm.info, stream.completion))
        completion = stream.wait()
    if form != "json":
        for call in completion.tool_calls:
            terminal.write_json(call)
    terminal.note(statistics(completion))
    if flaw := verdict(completion):
        raise flaw


def _show_prefill(stream: ChatStream, terminal: Terminal) -> None:
    steps = stream.prefill()
    done, total = next(steps, (0, 0))
    if total - done >= _WORTH_A_BAR:
        with terminal.progress("Reading the prompt", total, "tokens", done) as advance:
            for prefilled, _ in steps:
                advance(prefilled - done)
                done = prefilled


def _to_json(info: ModelInfo, completion: Completion) -> dict[str, Any]:
    timings = {"load_s": info.load_s, **asdict(completion.timings)}
    scores = completion.prompt_logprobs
    return {
        "text": completion.text,
        "reasoning": completion.reasoning,
        "tool_calls": completion.tool_calls,
        "finish_reason": completion.finish_reason,
        "token_ids": completion.token_ids,
        "logprobs": completion.logprobs,
        **({"prompt_logprobs": scores} if scores else {}),
        "usage": asdict(completion.usage),
        "timings": {name: round(value, 4) for name, value in timings.items()},
        "speculation": asdict(completion.speculation) if completion.speculation else None,
        "plan": info.plan,
    }


def statistics(completion: Completion) -> str:
    usage, timings = completion.usage, completion.timings
    cached = f" ({usage.cached_tokens} cached)" if usage.cached_tokens else ""
    line = (
        f"{usage.prompt_tokens} tokens in{cached} at {timings.prefill_tokens_per_s:.1f} tok/s, "
        f"{usage.completion_tokens} out"
    )
    if timings.decode_tokens_per_s:
        line += f" at {timings.decode_tokens_per_s:.1f} tok/s"
    if completion.finish_reason == "length" and not completion.context_exhausted:
        line += ", stopped by --max-tokens"
    return f"{line}; {_drafts(completion.speculation)}" if completion.speculation else line


def _drafts(speculation: DraftStats) -> str:
    kind = speculation.method.removeprefix("draft_")
    if not speculation.drafted:
        return f"no {kind} drafts"
    shares = (
        " ".join(f"{share:.0%}" for share in speculation.acceptance_by_position if share) or "0%"
    )
    return (
        f"{speculation.accepted} of {speculation.drafted} {kind} drafts accepted "
        f"(by position {shares}), {speculation.tokens_per_step:.2f} tokens a step"
    )
