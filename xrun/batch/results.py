"""The output line: OpenAI's batch result, and under "xrun" what resuming needs to know."""

import json
import re
import secrets
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from xrun.answer.completion import verdict
from xrun.batch.rows import Row, RowError
from xrun.openai.request import FIELD_NAMES
from xrun.openai.response import chat_completion

if TYPE_CHECKING:
    from xrun.answer.completion import Completion

VERSION = 1

# What a terminal obeys, what some readers take for a line end, and what UTF-8 cannot hold.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True, kw_only=True)
class Job:
    """Digests that every line of one output shares. None is not known, and is not compared."""

    model: str | None = None
    weights: str | None = None
    settings: str | None = None
    input: str | None = None  # A pipe's is not known until it ends.
    shard: str | None = None


@dataclass(frozen=True)
class Result:
    row: Row
    completion: "Completion | None" = None
    problem: RowError | None = None  # beside a completion, it says why that is not whole


def judge(row: Row, completion: "Completion") -> Result:
    if not (flaw := verdict(completion)):
        return Result(row, completion)
    message = " ".join(str(flaw.respell(FIELD_NAMES)).splitlines())
    problem = RowError(code=flaw.code, message=f"{row.place}: {message}")
    return Result(row, None if completion.error else completion, problem)


def result_line(result: Result, model: str, job: Job) -> str:
    key, row, response = secrets.token_hex(12), result.row, None
    if result.completion:
        body = chat_completion(result.completion, model, key)
        response = {"status_code": 200, "request_id": f"req_{key}", "body": body}
    line = {
        "id": f"batch_req_{key}",
        "custom_id": row.custom_id,
        "response": response,
        "error": asdict(result.problem) if result.problem else None,
        "xrun": {"version": VERSION, "row": row.number, "digest": row.digest, **asdict(job)},
    }
    text = json.dumps(line, ensure_ascii=False)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"
