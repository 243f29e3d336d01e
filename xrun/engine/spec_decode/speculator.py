"""Decides how much to draft and to check, from how often drafts were right and what steps cost."""

from collections import abc, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from typing import TYPE_CHECKING

from xrun.engine.batch import Batch, Span, Timing
from xrun.engine.sequence import Sequence
from xrun.engine.spec_decode.drafters import Drafter, HeadDrafter, ModelDrafter, NgramDrafter
from xrun.engine.spec_decode.step_costs import StepCosts

if TYPE_CHECKING:
    from xrun.plan.speculation import Speculation
    from xrun.step.shapes import StepSizes

_OWN_FADE, _SHARED_FADE = 0.95, 0.997  # of evidence, in a step
_PRIOR_TRIALS = 5
_MARGIN = 1.03  # Drafts must promise this much, since the estimates are noisy.
_NEGLIGIBLE = 0.03  # a draft's chance
_RECENT = 32  # tokens that tell which part of the vocabulary a text is in
_USUAL_ANSWER = 128  # tokens over which a drafter's catching up is spread, at least


@dataclass
class _Evidence:
    right: float = 0.0
    tried: float = 0.0

    def fade(self, share: float) -> None:
        self.right, self.tried = self.right * share, self.tried * share

    def chance(self, prior: float) -> float:
        return (self.right + _PRIOR_TRIALS * prior) / (self.tried + _PRIOR_TRIALS)


@dataclass
class _Source:
    """A drafter, its record with this sequence and with all, and what it offers now."""

    drafter: Drafter
    shared: _Evidence
    own: _Evidence = field(default_factory=_Evidence)
    offer: abc.Sequence[int] = ()

    @property
    def chance(self) -> float:
        """That a draft is right if those before it are."""
        return self.own.chance(self.shared.chance(self.drafter.prior))

    @property
    def worth(self) -> float:
        chance = self.chance
        return chance * (1 - chance ** len(self.offer)) / (1 - chance)

    def score(self, tokens: abc.Sequence[int]) -> None:
        """An offer that was not checked still shows how it would have begun."""
        self.own.fade(_OWN_FADE)
        for draft, token in zip(self.offer, tokens, strict=False):
            for evidence in (self.own, self.shared):
                evidence.right += draft == token
                evidence.tried += 1
            if draft != token:
                break


class Speculator:
    """Plain Python, as the scheduler is. With a fixed count it only picks among the offers."""

    def __init__(
        self,
        settings: "Speculation",
        sizes: "StepSizes",
        vocabulary: int,
        page_size: int,
        recurrent: bool = False,
    ) -> None:
        """`recurrent` says that a draft model has such state."""
        self._settings, self._sizes, self._page_size = settings, sizes, page_size
        self._is_token = range(vocabulary).__contains__
        self.costs = StepCosts()
        self._shared = defaultdict[str, _Evidence](_Evidence)
        self._sources: dict[int, list[_Source]] = {}  # by sequence. A network comes last.
        self._read_pages = None if recurrent else set[int]()  # that a draft model has filled too
        self._passes = 0  # of the last order
        self._overhead = 0.0  # what they cost

    def start(self, sequence: Sequence) -> None:
        """It has just got its slot and its pages."""
        settings = self._settings
        sizes = range(settings.prompt_lookup_max, settings.prompt_lookup_min - 1, -1)
        drafters: list[Drafter] = [NgramDrafter(sequence, size) for size in sizes if size]
        if settings.method in ("mtp", "dflash"):
            drafters.append(HeadDrafter(sequence, in_blocks=settings.method == "dflash"))
        elif settings.method == "draft_model" and not sequence.images:
            drafters.append(ModelDrafter(sequence, self._read_pages, self._page_size))
        self._sources[sequence.id] = [_Source(x, self._shared[x.name]) for x in drafters]

    def stop(self, sequence: Sequence) -> None:
        del self._sources[sequence.id]

    def forget(self, pages: abc.Iterable[int]) -> None:
        """These are about to hold other tokens."""
        if self._read_pages:
            self._read_pages.difference_update(pages)

    def observe(
        self, sequence: Sequence, tokens: abc.Sequence[int], drafted: abc.Sequence[int]
    ) -> None:
        """It has grown by these tokens, after which the device drafted those."""
        room = min(self._settings.num_speculative_tokens, sequence.room)
        for source in self._sources[sequence.id]:
            source.score(tokens)
            source.offer = list(takewhile(self._is_token, source.drafter.offer(drafted, room)))

    def choose(self, sequences: abc.Sequence[Sequence]) -> None:
        """Give those that are about to decode the drafts that are worth checking."""
        if any(sequence.drafts for sequence in sequences):  # Their step was taken back.
            return
        offers = [(x, best) for x in sequences if (best := self._best_offer(x))]
        counts = [len(source.offer) for _, source in offers]
        if self._settings.adaptive and offers:
            claims = [(source.chance, len(source.offer)) for _, source in offers]
            counts = self._allot(claims, len(sequences), lambda counts: self._overhead)
        for (sequence, source), count in zip(offers, counts, strict=True):
            sequence.drafts = list(source.offer[:count])

    def order(self, batch: Batch, running: abc.Mapping[int, Sequence]) -> Batch:
        """The batch, with what the device is to draft after it."""
        self._passes, self._overhead = 0, 0.0
        if batch.scoring or (batch.chunks and self._settings.method == "draft_model"):
            return batch
        spans = [x for x in (*batch.decoding, *batch.chunks) if x.following < 0]
        networks = {
            span.request_id: sources[-1]
            for span in spans
            if (sources := self._sources[span.request_id]) and not sources[-1].drafter.is_free
        }
        if not networks:
            return batch
        depths = dict.fromkeys(networks, self._settings.num_speculative_tokens)
        if self._settings.adaptive:
            depths = self._depths([(running[x], y) for x, y in networks.items()], len(spans))
        if not (depth := max(depths.values())):
            return batch
        self._passes = next(iter(networks.values())).drafter.passes(depth)
        self._overhead = self._passes * self.costs.draft_pass(self._sizes.bucket(len(spans)))

        def ordered(span: Span) -> Span:
            """The passes cost the same for all, so only one with reading to do is left out."""
            source = networks.get(span.request_id)
            if source and (depths[span.request_id] or not source.drafter.behind()):
                return source.drafter.order(span)
            return span

        narrow = all(self._suits_narrow_head(running[each]) for each in networks)
        decoding, chunks = ([*map(ordered, each)] for each in (batch.decoding, batch.chunks))
        return batch._replace(decoding=decoding, chunks=chunks, depth=depth, narrow=narrow)

    def _suits_narrow_head(self, sequence: Sequence) -> bool:
        size = self._settings.draft_vocab_size
        return not size or sum(map(size.__le__, sequence.tokens[-_RECENT:])) <= _RECENT // 8

    def timed(self, batch: Batch, timing: Timing) -> None:
        """For the batch of the last order."""
        if not self._settings.adaptive or batch.scoring:
            return
        for evidence in self._shared.values():
            evidence.fade(_SHARED_FADE)
        rows = sum([len(span.tokens) for span in (*batch.decoding, *batch.chunks)])
        if batch.chunks:
            self.costs.add_prompts(rows, timing)
        else:
            unread = sum([len(span.unread) for span in batch.decoding])
            shape = self._sizes.padded(len(batch.decoding), rows)
            self.costs.add(*shape, self._passes, unread, timing)

    def _best_offer(self, sequence: Sequence) -> _Source | None:
        offering = [source for source in self._sources[sequence.id] if source.offer]
        return max(offering, key=lambda source: source.worth, default=None)

    def _depths(self, networks: list[tuple[Sequence, _Source]], sequences: int) -> dict[int, int]:
        claims, debts = [], []
        for sequence, source in networks:
            # A match in the text that will probably go on needs no network beside it.
            used = self._best_offer(sequence) if sequence.drafts else None
            lasts = used and used.drafter.is_free and used.chance ** len(sequence.drafts) > 0.5
            most = min(self._settings.num_speculative_tokens, sequence.room - 1)
            claims.append((source.chance, 0 if lasts else most))
            written = len(sequence.tokens) - len(sequence.request.prompt)
            horizon: float = min(max(_USUAL_ANSWER, written), sequence.room + 1)
            horizon *= min(source.chance / source.drafter.prior, 1) ** 3  # A poor one soon rests.
            debts.append(source.drafter.behind() * self.costs.unread_token / horizon)
        each, drafter = self.costs.draft_pass(self._sizes.bucket(sequences)), source.drafter

        def overhead(counts: list[int]) -> float:
            reading = sum(
                x * (1 + count / 2) for x, count in zip(debts, counts, strict=True) if count
            )
            return each * drafter.passes(max(counts)) + reading

        counts = self._allot(claims, sequences, overhead, optional=True)
        if any(counts) and drafter.passes(2) == 1:  # A block comes whole.
            counts = [self._settings.num_speculative_tokens] * len(counts)
        return {sequence.id: count for (sequence, _), count in zip(networks, counts, strict=True)}

    def _allot(
        self,
        claims: list[tuple[float, int]],
        sequences: int,
        overhead: abc.Callable[[list[int]], float],
        optional: bool = False,
    ) -> list[int]:
        """The drafts for each claim (a chance and a most) that give the most tokens a second.

        The likeliest drafts fill each width of step in turn. `overhead` is the time beside the
        step, which no drafts would save if it is `optional`.
        """
        size, counts = self._sizes.bucket(sequences), [0] * len(claims)
        best = counts.copy()
        if self.costs.is_blank:  # Plain steps come first, as the measure of all others.
            return best
        drafts = [
            (odds, index)
            for index, (chance, most) in enumerate(claims)
            for odds in takewhile(_NEGLIGIBLE.__lt__, (chance**at for at in range(1, most + 1)))
        ]
        drafts.sort(reverse=True)
        gains = list(accumulate((odds for odds, _ in drafts), initial=sequences))
        plain = self.costs.check(size, 1) + (0 if optional else overhead(counts))
        best_rate, taken = _MARGIN * sequences / plain, 0
        for width in self._sizes.widths(size)[1:]:
            if taken == len(drafts):
                break
            for _, index in drafts[taken : (taken := min(size * width - sequences, len(drafts)))]:
                counts[index] += 1
            if (
                rate := gains[taken] / (self.costs.check(size, width) + overhead(counts))
            ) > best_rate:
                best_rate, best = rate, counts.copy()
        return best
