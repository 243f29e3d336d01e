"""Whether a finished answer is whole. The codes are those of batch output."""

from typing import TYPE_CHECKING

from xrun.errors import IncompleteError, RunError, XrunError

if TYPE_CHECKING:
    from xrun.answer.completion import Completion


def verdict(completion: "Completion") -> XrunError | None:
    if completion.error:
        return RunError(completion.error, code="generation_failed")
    if completion.context_exhausted:
        tokens = completion.usage.prompt_tokens + completion.usage.completion_tokens
        cause = f"The context of {tokens} tokens ended"
        fix = "Raise --max-model-len if the model allows it"
    elif completion.finish_reason == "length":
        cause, fix = "--max-tokens was reached", "Raise --max-tokens"
    else:
        cause, fix = "The output ended", "Ask again"
    if completion.unanswered:
        code, effect = "no_answer", "while the model was thinking, so there is no answer"
        fix += ", lower --reasoning-effort, or use --no-think"
    elif completion.schema_incomplete:
        code, effect = "schema_incomplete", "before the JSON was whole, so it breaks the schema"
        fix += ", or bound the schema's strings and arrays"
    elif completion.context_exhausted:
        code, effect = "context_exhausted", "before the answer did, so it is cut short"
        fix += ", or shorten the prompt"
    else:
        return None
    return IncompleteError(f"{cause} {effect}.\n{fix}.", code=code)
