"""What an earlier run left in the output, and whether this run is the same job."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from xrun.batch.results import VERSION, Job
from xrun.errors import UsageError

_DIFFERENCES = {
    "model": "another model or quantization, or other image options such as --xdrope-layout",
    "weights": "another model's weights",
    "settings": "other generation options or another --prompt",
    "input": "an input that has changed since",
    "shard": "another --shard",
}


@dataclass
class ResumeState:
    name: str = ""
    digests: dict[int, str] = field(default_factory=dict)  # by row number
    jobs: set[Job] = field(default_factory=set)
    failed: int = 0
    size: int = 0  # bytes to keep, which leaves out a torn last line

    def check(self, job: Job) -> None:
        for earlier in self.jobs:
            for key in _DIFFERENCES:
                then, now = getattr(earlier, key), getattr(job, key)
                if then and now and then != now:
                    raise self.mismatch(key, f" ({then})" * (key == "shard"))

    def mismatch(self, key: str, detail: str = "") -> UsageError:
        return UsageError(
            f"{self.name} cannot be resumed: it was written with {_DIFFERENCES[key]}{detail}.\n"
            "Run it as before, name another -o, or start again with --overwrite."
        )


def read_earlier(lines: Iterable[bytes], name: str) -> ResumeState:
    earlier, torn = ResumeState(name), 0
    for number, line in enumerate(lines, 1):
        if line.strip():
            if torn:
                raise UsageError(
                    f"Line {torn} of {name} is damaged. Delete that line, and --resume redoes it."
                )
            try:
                value = json.loads(line)
            except (ValueError, RecursionError):
                # A kill leaves the start of a line, and a power cut may leave zeros.
                if not earlier.digests and (line[:1] not in b"{\0" or line.endswith(b"\n")):
                    raise _foreign(number, name) from None
                torn = number
            else:
                _take(earlier, value, number)
        if not torn:
            earlier.size += len(line)
    return earlier


def _take(earlier: ResumeState, value: Any, number: int) -> None:
    match value:
        case {"xrun": {"version": int(version)}} if version > VERSION:
            raise UsageError(f"{earlier.name} was written by a newer xrun. Upgrade to resume it.")
        case {"xrun": {"row": int(row), "digest": str(digest), **facts}} if all(
            isinstance(facts.get(key), str | None) for key in _DIFFERENCES
        ):
            earlier.digests[row] = digest
            earlier.jobs.add(Job(**{key: value["xrun"].get(key) for key in _DIFFERENCES}))
            earlier.failed += value.get("error") is not None
        case _:
            raise _foreign(number, earlier.name)


def _foreign(number: int, name: str) -> UsageError:
    return UsageError(
        f"Line {number} of {name} is not a result of xrun batch, so it cannot be resumed.\n"
        "Name another -o, or replace the file with --overwrite."
    )
