"""One answer's place in a compiled grammar.

Its masks come from a sandbox of its own. llguidance's limits do not cover all that a mask can
cost, and no trial beforehand can reach every place in a grammar.
"""

from typing import NamedTuple

from xrun.answer.grammar import guidance
from xrun.answer.grammar.bounded import FULL, QUICK
from xrun.answer.grammar.guidance import State
from xrun.errors import XrunError
from xrun.io.sandbox import LimitError, Sandbox

_QUICK_MASK = QUICK._replace(seconds=0.05)
_FULL_MASK = FULL._replace(seconds=2)
_USUAL_MASK_S = 0.005  # A matcher that averages more is slow.
_SLOW_WAIT_S = 0.001


class Compiled(NamedTuple):
    sandbox: Sandbox
    start: State
    nbytes: int  # that compiling took, and that it keeps while an answer holds it

    @property
    def is_alive(self) -> bool:
        return self.sandbox.is_alive


class Matcher:
    """`consume` and `rollback` only note tokens. The sandbox catches up when a state is wanted."""

    def __init__(self, compiled: Compiled) -> None:
        self.error: str | None = None  # It stays, even if the token at fault is taken back.
        self.is_lost = False  # The error is a failure of its sandbox, and not of its grammar.
        self.compiled, self._quota = compiled, _QUICK_MASK
        self._tokens: list[int] = []
        self._state: State | None = None  # after those tokens
        self._sandbox: Sandbox | None = None
        self._sent = 0  # tokens that the sandbox holds
        self._shared = 0  # of those, how many still begin `_tokens`
        self._asked = False  # A reply is to come.
        self._debt_s = 0.0  # time beyond the usual

    @property
    def is_slow(self) -> bool:
        """Whether its masks take so long that other answers should not wait for them."""
        return self._quota is _FULL_MASK or self._debt_s > _QUICK_MASK.seconds

    def consume(self, token: int) -> None:
        self._tokens.append(token)
        self._state = None

    def rollback(self, count: int) -> None:
        del self._tokens[len(self._tokens) - count :]
        self._shared, self._state = min(self._shared, len(self._tokens)), None

    def prefetch(self) -> None:
        """Begin the next mask, so that the sandboxes of a batch work at the same time."""
        if self._known() is None and not self.is_slow:
            self._ask(masked=True)

    def is_ready(self) -> bool:
        """Whether `state` would not wait. For a slow matcher this only begins the work."""
        while self._known() is None:
            sandbox = self._ask(masked=True)
            if self.is_slow and not sandbox.has_reply(_SLOW_WAIT_S):
                return False
            self._receive(sandbox)
        return True

    def state(self, masked: bool = True) -> State:
        """Without `masked` the state may lack its mask, and is quick to find."""
        if masked and not self.error:
            self._open()  # The first mask is known, so the fork is made while the device works.
        while (state := self._known(masked)) is None:
            self._receive(self._ask(masked))
        return state

    def close(self) -> None:
        """End the sandbox. If a state is wanted again, a new one consumes all the tokens."""
        if self._sandbox:
            self._sandbox.close()
        self._sandbox, self._sent, self._shared, self._asked = None, 0, 0, False

    def _known(self, masked: bool = True) -> State | None:
        if self.error:
            return State(error=self.error)
        if not self._tokens:
            return self.compiled.start
        return self._state if self._state and (self._state.mask or not masked) else None

    def _open(self) -> Sandbox:
        self._sandbox = self._sandbox or self.compiled.sandbox.fork()
        return self._sandbox

    def _ask(self, masked: bool) -> Sandbox:
        sandbox = self._open()
        if not self._asked:
            back, new = self._sent - self._shared, self._tokens[self._shared :]
            sandbox.send(self._quota, guidance.move, back, new, masked)
            self._sent = self._shared = len(self._tokens)
            self._asked = True
        return sandbox

    def _receive(self, sandbox: Sandbox) -> None:
        try:
            state: State = sandbox.receive()
        except LimitError as error:
            if self._quota is _FULL_MASK:
                self.error = f"finding the next tokens {error}, which is the limit"
            self._quota = _FULL_MASK
            self.close()
        except XrunError as error:
            self.error, self.is_lost = str(error).splitlines()[0].rstrip("."), True
            self.close()
        except BaseException:  # such as Ctrl-C, which may leave half a reply unread
            self.close()
            raise
        else:
            self._asked, self.error = False, state.error
            self._debt_s = max(self._debt_s + state.seconds - _USUAL_MASK_S, 0)
            if self._sent == self._shared == len(self._tokens):
                self._state = state
