"""Printing one answer, as a stream of text or as one JSON object."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from xrun.cli.terminal import Terminal
from xrun.errors import IncompleteError

if TYPE_CHECKING:
    from xrun.api import LLM
    from xrun.text.completion import Completion
    from xrun.text.stream import Stream


def print_answer(llm: "LLM", stream: "Stream", terminal: Terminal, as_json: bool) -> None:
    """Print all that the model gives, and only then raise if the answer is not whole."""
    with stream:
        try:
            for piece in stream:
                if not as_json:
                    terminal.write(piece)
        finally:
            terminal.end_line()
            if as_json and stream.completion:
                terminal.write_json(_to_json(llm, stream.completion))
        completion = stream.wait()
    terminal.note(_statistics(completion))
    if completion.context_exhausted:
        raise IncompleteError(
            f"The answer was cut short where the context of {llm.plan.max_model_len} tokens ends.\n"
            "Raise --max-model-len, shorten the prompt, or set --max-tokens."
        )


def _to_json(llm: "LLM", completion: "Completion") -> dict[str, Any]:
    timings = {"load_s": llm.load_s, **asdict(completion.timings)}
    return {
        "text": completion.text,
        "reasoning": None,
        "tool_calls": [],
        "finish_reason": completion.finish_reason,
        "token_ids": completion.token_ids,
        "usage": asdict(completion.usage),
        "timings": {name: round(value, 4) for name, value in timings.items()},
        "speculation": None,
        "plan": llm.plan.brief(),
    }


def _statistics(completion: "Completion") -> str:
    usage, timings = completion.usage, completion.timings
    line = (
        f"{usage.prompt_tokens} tokens in at {timings.prefill_tokens_per_s:.1f} tok/s, "
        f"{usage.completion_tokens} out"
    )
    if timings.decode_tokens_per_s:
        line += f" at {timings.decode_tokens_per_s:.1f} tok/s"
    if completion.finish_reason == "length" and not completion.context_exhausted:
        line += ", stopped by --max-tokens"
    return line
