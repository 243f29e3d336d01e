"""A make-believe device, which holds every cache entry to the tokens that it should stand for."""

from collections import Counter, defaultdict
from itertools import accumulate

from xrun.engine.batch import Assign, CopyPage, CopyState, Start, Swap
from xrun.models.cache_config import CacheGroup

FULL, WINDOW, STATE = CacheGroup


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
    def __init__(self, limits, cache, choose):
        self.limits, self.cache, self.choose = limits, cache, choose
        self.tables = {FULL: {}, WINDOW: defaultdict(dict)}
        self.histories, self.states, self.counts = {}, {}, Counter()
        # A page maps (layer, offset) to a digest. A snapshot has one digest, under "state".
        self.blocks = [[{} for _ in range(cache.blocks(group))] for group in CacheGroup]
        self.host = [[{} for _ in range(cache.host_blocks(group))] for group in CacheGroup]

    def apply(self, command):
        match command:
            case Start(slot, tokens):
                self.histories[slot], self.states[slot] = list(tokens), {}
                self.tables[FULL][slot] = {}
            case Assign(group, slot, first, pages):
                self.tables[group][slot].update(enumerate(pages, first))
            case CopyPage(group, source, target):
                self.blocks[group][target] = dict(self.blocks[group][source])
            case Swap(group, blocks, host_blocks, True):
                for block, host_block in zip(blocks, host_blocks, strict=True):
                    self.host[group][host_block] = dict(self.blocks[group][block])
            case Swap(group, blocks, host_blocks, False):
                assert group != STATE
                self.counts["restored windows" if group else "restored pages"] += len(blocks)
                for block, host_block in zip(blocks, host_blocks, strict=True):
                    self.blocks[group][block] = dict(self.host[group][host_block])
            case CopyState(slot, length, number, True, on_host):
                self.counts["restored states"] += on_host
                snapshot = (self.host if on_host else self.blocks)[STATE][number]
                self.states[slot] = {length: snapshot.get("state")}
            case CopyState(slot, length, number, False, False):
                self.blocks[STATE][number] = {"state": self.states[slot][length]}

    def place(self, slot, layer, position):
        index, offset = divmod(position, self.cache.page_size)
        group = WINDOW if layer == "window" else FULL
        return self.blocks[group][self.tables[group][slot][index]], (layer, offset)

    def append(self, slot, layer, tokens, positions):
        """Write these positions, and hold all before them to the slot's own tokens."""
        wanted = digests(tokens)
        seen = max(positions.start - self.cache.window + 1, 0)
        for position in range(seen if layer == "window" else layer == "mtp", positions.stop):
            page, key = self.place(slot, layer, position)
            if position in positions:
                page[key] = wanted[position]
            assert page.get(key) == wanted[position], (layer, position)

    def run(self, batch):
        for command in batch.commands:
            self.apply(command)
        order = batch.drafting
        for span in (span for chunks in order.backlog_steps(self.limits.chunk) for span in chunks):
            tokens = [*self.histories[span.slot][: span.start], *span.tokens]
            self.append(span.slot, "drafter", tokens, range(span.start, len(tokens)))
        found = [self.run_span(span, len(span.tokens), order) for span in batch.decoding]
        return zip(*found, *(self.run_span(x, 1, order) for x in batch.chunks), strict=True)

    def run_span(self, span, sampled, order):
        depth, limit = order.depth, order.limits.get(span.slot, 0)
        slot, start, end = span.slot, span.start, span.start + len(span.tokens)
        tokens = self.histories[slot] = [*self.histories[slot][:start], *span.tokens]
        self.append(slot, "model", tokens, range(start, end))
        if self.cache.window:
            self.append(slot, "window", tokens, range(start, end))
        if self.cache.snapshots:
            assert not start or self.states[slot][start] == digests(tokens)[start - 1], "state"
            self.states[slot] = dict(list(enumerate(digests(tokens), 1))[-sampled:])
        samples = [next_token(tokens[:at]) for at in range(end - sampled + 1, end + 1)]
        kept = end - sampled + 1
        while kept < end and tokens[kept] == next_token(tokens[:kept]):
            kept += 1
        chain = [
            *tokens[:kept],
            next_token(tokens[:kept]) if span.next_token < 0 else span.next_token,
        ]
        for _ in range(depth * bool(limit)):
            chain.append(self.choose.choice([next_token(chain), next_token(chain), 1]))
        if self.limits.mtp or limit:
            last = max(min(kept + depth, limit), kept + 1)
            self.append(
                slot, "mtp" if self.limits.mtp else "drafter", chain, range(start + 1, last)
            )
        return samples, chain[kept + 1 :]
