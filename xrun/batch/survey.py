"""A first pass over the input: how many rows there are, and whether they are still the same."""

from collections.abc import Iterable
from dataclasses import dataclass

from xrun.batch.digests import digest
from xrun.batch.resume import ResumeState
from xrun.batch.rows import Row, RowShard


@dataclass(frozen=True, kw_only=True)
class InputSurvey:
    digest: str
    remaining: int  # rows of this shard that have no line yet
    with_images: int  # of those


def survey(rows: Iterable[Row], shard: RowShard, earlier: ResumeState) -> InputSurvey:
    whole, remaining, with_images, last = "", 0, 0, 0
    for row in rows:
        own, last = row.digest, row.number
        whole = digest([whole, own])
        if row.number not in earlier.digests:
            remaining += shard.has(row)
            with_images += shard.has(row) and row.has_images
        elif earlier.digests[row.number] != own:
            raise earlier.mismatch("input", f" ({row.place} differs)")
    if last < max(earlier.digests, default=0):
        raise earlier.mismatch("input", " (rows are missing)")
    return InputSurvey(digest=whole, remaining=remaining, with_images=with_images)
