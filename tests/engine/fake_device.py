"""A make-believe device, which holds every cache entry to the tokens that it should stand for."""

from collections import Counter, defaultdict
from itertools import accumulate

from xrun.engine.batch import (
    Assign,
    CopyPage,
    CopySnapshot,
    RestorePages,
    Snapshot,
    SpillPages,
    Start,
)


def digests(tokens):
    """What the caches hold at each position: a number that depends on all the tokens so far."""
    return list(accumulate(tokens, lambda digest, token: (digest * 31 + token) % 1_000_003))


def next_token(tokens):
    return digests(tokens)[-1] % 3 + 1


def alone(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class Device:
    def __init__(self, limits, choose):
        self.limits, self.choose = limits, choose
        self.tables, self.histories, self.states, self.snapshots = {}, {}, {}, {}
        # Of each of these the second is the window layers'. A page is by layer and place.
        self.pages = [[{} for _ in range(x)] for x in (limits.pages, limits.window_pages)]
        self.host = [[None] * x for x in (limits.host_pages, limits.host_window_pages)]
        self.window_tables, self.counts = defaultdict(dict), Counter()

    def apply(self, command):
        windowed = getattr(command, "windowed", False)
        pool, host = self.pages[windowed], self.host[windowed]
        match command:
            case Start(slot, tokens):
                self.histories[slot], self.tables[slot], self.states[slot] = list(tokens), {}, {}
            case Assign(slot, first, pages):
                (self.window_tables if windowed else self.tables)[slot].update(
                    enumerate(pages, first)
                )
            case CopyPage(source, target):
                pool[target] = dict(pool[source])
            case SpillPages(pages, places):
                for page, place in zip(pages, places, strict=True):
                    host[place] = dict(pool[page])
            case RestorePages(pages, places):
                self.counts["restored windows" if windowed else "restored pages"] += len(pages)
                for page, place in zip(pages, places, strict=True):
                    pool[page] = dict(host[place])
            case CopySnapshot(source, target):
                assert source < self.limits.snapshots <= target
                assert target < self.limits.snapshots + self.limits.host_snapshots
                self.snapshots[target] = self.snapshots[source]
            case Snapshot(slot, length, number, True):
                self.counts["restored states"] += number >= self.limits.snapshots
                self.states[slot] = {length: self.snapshots[number]}
            case Snapshot(slot, length, number, False):
                assert number < self.limits.snapshots
                self.snapshots[number] = self.states[slot][length]

    def place(self, slot, layer, position):
        index, offset = divmod(position, self.limits.page_size)
        table = (self.window_tables if layer == "window" else self.tables)[slot]
        return self.pages[layer == "window"][table[index]], (layer, offset)

    def append(self, slot, layer, tokens, positions):
        """Write these positions, and hold all before them to the slot's own tokens."""
        wanted = digests(tokens)
        seen = max(positions.start - self.limits.window + 1, 0)
        for position in range(seen if layer == "window" else layer == "mtp", positions.stop):
            page, key = self.place(slot, layer, position)
            if position in positions:
                page[key] = wanted[position]
            assert page.get(key) == wanted[position], (layer, position)

    def run(self, batch):
        for command in batch.commands:
            self.apply(command)
        for span in (span for chunks in batch.unread_chunks(self.limits.chunk) for span in chunks):
            tokens = [*self.histories[span.slot][: span.start], *span.tokens]
            self.append(span.slot, "drafter", tokens, range(span.start, len(tokens)))
        found = [self.run_span(span, len(span.tokens), batch.depth) for span in batch.decoding]
        return zip(*found, *(self.run_span(x, 1, batch.depth) for x in batch.chunks), strict=True)

    def run_span(self, span, sampled, depth):
        slot, start, end = span.slot, span.start, span.start + len(span.tokens)
        tokens = self.histories[slot] = [*self.histories[slot][:start], *span.tokens]
        self.append(slot, "model", tokens, range(start, end))
        if self.limits.window:
            self.append(slot, "window", tokens, range(start, end))
        if self.limits.snapshots:
            assert not start or self.states[slot][start] == digests(tokens)[start - 1], "state"
            self.states[slot] = dict(list(enumerate(digests(tokens), 1))[-sampled:])
        samples = [next_token(tokens[:at]) for at in range(end - sampled + 1, end + 1)]
        kept = end - sampled + 1
        while kept < end and tokens[kept] == next_token(tokens[:kept]):
            kept += 1
        chain = [
            *tokens[:kept],
            next_token(tokens[:kept]) if span.following < 0 else span.following,
        ]
        for _ in range(depth * bool(span.limit)):
            chain.append(self.choose.choice([next_token(chain), next_token(chain), 1]))
        if self.limits.mtp or span.limit:
            last = max(min(kept + depth, span.limit), kept + 1)
            self.append(
                slot, "mtp" if self.limits.mtp else "drafter", chain, range(start + 1, last)
            )
        return samples, chain[kept + 1 :]
