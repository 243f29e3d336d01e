"""Keeps a prompt that wants log-probabilities from holding up other clients' answers.

It is read whole, even if it is cached, and each of its rows goes through the output head.
"""

from math import inf

_ROWS_BESIDE_OTHERS = 16  # in a step
_REST = 4  # seconds that it leaves to others, for each second that it took
_ALONE_AFTER_S = 1.0  # of steps with no other request, after which it takes whole chunks again


class ScoringShare:
    def __init__(self) -> None:
        self._alone_s = inf  # of steps since another request was in one
        self._rest_s = 0.0
        self._plain_step_s = 0.0  # of the last step that scored no prompt

    def most_rows(self, others_run: bool) -> float:
        """For all such prompts together, in the next step."""
        if others_run and self._rest_s > 0:
            return 0
        return _ROWS_BESIDE_OTHERS if others_run or self._alone_s < _ALONE_AFTER_S else inf

    def note_step(self, seconds: float, scored: bool, served_others: bool) -> None:
        self._alone_s = 0.0 if served_others else self._alone_s + seconds
        if scored:
            self._rest_s = _REST * (seconds - self._plain_step_s * served_others)
        else:
            self._rest_s, self._plain_step_s = self._rest_s - seconds, seconds
