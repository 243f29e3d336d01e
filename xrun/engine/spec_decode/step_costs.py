"""What steps take on this machine, as far as they have been timed."""

from collections import deque
from statistics import median_low

from xrun.engine.batch import Timing

_STALE = 1000  # steps after which a time is forgotten, so that its shape is tried again
_MEMORY_BOUND = 16  # rows up to which a prompt's cost for a row says nothing
_LONG_CHUNK = 32
_DRAFTER_SHARE = 0.05  # of the target's time, until a drafter has been timed


class _Times:
    def __init__(self) -> None:
        self.samples, self.last_step, self.usual = deque[float](maxlen=5), 0, 0.0

    def add(self, value: float, step: int) -> None:
        self.samples.append(value)
        # A first run also faults pages in, and noise only ever adds.
        self.last_step, self.usual = step, median_low(self.samples) * (len(self.samples) > 1)


class StepCosts:
    """Costs are relative to a level that follows the machine's load and the contexts' growth, so
    that old times can be compared with new ones."""

    def __init__(self) -> None:
        self._level, self._steps = 1.0, 0
        self._checks: dict[tuple[int, int], _Times] = {}  # by sequences and rows for each
        self._passes: dict[int, _Times] = {}  # by sequences
        self._prompt_row, self._unread_token = _Times(), _Times()

    def add_prompts(self, rows: int, timing: Timing) -> None:
        if rows >= _LONG_CHUNK:
            self._prompt_row.add(timing.check / rows / self._level, self._steps)

    def add(self, sequences: int, width: int, passes: int, unread: int, timing: Timing) -> None:
        step = self._steps = self._steps + 1
        times = self._checks.setdefault((sequences, width), _Times())
        if times.usual:
            self._level *= min(max(timing.check / self._level / times.usual, 0.5), 2) ** 0.25
        times.add(timing.check / self._level, step)
        if passes:
            each = timing.draft / passes / self._level
            self._passes.setdefault(sequences, _Times()).add(each, step)
        if unread >= _LONG_CHUNK:
            self._unread_token.add(timing.catch_up / unread / self._level, step)
        for key in [key for key, x in self._checks.items() if x.last_step < step - _STALE]:
            del self._checks[key]

    @property
    def is_blank(self) -> bool:
        return not any(times.usual for times in self._checks.values())

    def check(self, sequences: int, width: int) -> float:
        """For a shape that has not been timed, the least that it can cost, so that it is tried."""
        if (own := self._checks.get((sequences, width))) and own.usual:
            return own.usual
        rows = sequences * width
        bounds = [
            times.usual * min(1, sequences / count, rows / (count * each))
            for (count, each), times in self._checks.items()
        ]
        return max([*bounds, self._prompt_row.usual * rows * (rows > _MEMORY_BOUND)])

    def draft_pass(self, sequences: int) -> float:
        times = self._passes.get(sequences)
        return (times and times.usual) or _DRAFTER_SHARE * self.check(sequences, 1)

    @property
    def unread_token(self) -> float:
        return self._unread_token.usual or _DRAFTER_SHARE * self._prompt_row.usual
