"""Splits layers among tensor-parallel ranks. A lower rank never holds less than a higher one."""

from xrun.kernels.layouts.operand import BLOCK, divide_up

# A rank's shard may be larger by this factor to keep quantization groups whole. Splitting a group
# duplicates its scales, which costs about as much.
_WORTH_ALIGNING = 1.03


class Shard:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.most_ranks = 1 << 30  # the most ranks that every layer so far could be split among

    def items(self, count: int) -> range:
        self.most_ranks = min(self.most_ranks, count)
        return _share(count, self.rank, self.size)

    def columns(self, width: int) -> range:
        """This rank's columns: multiples of 32, and whole quantization groups if still balanced."""
        self.most_ranks = min(self.most_ranks, divide_up(width, BLOCK))

        def largest(unit: int) -> int:
            return divide_up(divide_up(width, unit), self.size) * unit

        limit = _WORTH_ALIGNING * largest(BLOCK)
        aligned = (x for x in (128, 64) if width >= x * self.size and largest(x) <= limit)
        unit = next(aligned, BLOCK)
        units = _share(divide_up(width, unit), self.rank, self.size)
        return range(units.start * unit, min(units.stop * unit, width))

    def heads(self, shared: int, heads: int) -> tuple[range, range]:
        """This rank's KV heads and query heads. KV heads are replicated if ranks outnumber them."""
        self.most_ranks = min(self.most_ranks, heads)
        each = heads // shared
        if self.size <= shared:
            own = _share(shared, self.rank, self.size)
            return own, scaled(own, each)
        # Count ranks from the end, so that the first KV head gets the fewest ranks.
        from_end = self.size - 1 - self.rank
        index = next(n for n in range(shared) if from_end in _share(self.size, n, shared))
        team, head = _share(self.size, index, shared), shared - 1 - index
        own = _share(each, team[-1] - from_end, len(team))
        return range(head, head + 1), scaled(own, 1, head * each)


def scaled(items: range, size: int, first: int = 0) -> range:
    """Convert a range of items of `size` rows each to a range of rows, offset by `first`."""
    return range(first + items.start * size, first + items.stop * size)


def _share(count: int, index: int, shares: int) -> range:
    least, extra = divmod(count, shares)
    start = index * least + min(index, extra)
    return range(start, start + least + (index < extra))
