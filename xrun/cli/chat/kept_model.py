"""A model in a process of its own: finding it, starting it, and replacing it."""

import json
import os
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection, HTTPResponse
from threading import Thread
from time import monotonic, sleep, time
from typing import IO, Any

from xrun.cli.terminal import Terminal
from xrun.client import GoneError, RemoteModel
from xrun.errors import ModelError, RunError, XrunError
from xrun.io.signals import unwinding_on_kill
from xrun.options import EngineOptions
from xrun.progress import Advance
from xrun.protocols.native import read_error
from xrun.serve.kept import POLL_S, Kept, make_folder
from xrun.serve.staleness import files_stamp, program_stamp

_HUNG_S = 15  # with no answer open, after it was told to end
_CLEANUP_S = 5
_ATTEMPTS = 3  # Another call may replace the process between a greeting and a request.


class _UnixConnection(HTTPConnection):
    def __init__(self, kept: Kept) -> None:
        super().__init__("localhost")
        self._kept = kept

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        with self._kept.address() as address:
            self.sock.connect(address)


class KeptModel(RemoteModel):
    """A `ChatModel`, once `attach` has been called. If its process ends, it starts another."""

    def __init__(
        self, kept: Kept, options: EngineOptions, seconds: float, terminal: Terminal
    ) -> None:
        super().__init__(partial(_UnixConnection, kept), f"The process that keeps {options.model}")
        self._kept, self._options, self._seconds = kept, options, seconds
        self._terminal = terminal
        self._told: set[tuple[str, str]] = set()
        self._load_s, self._hides_plan = 0.0, False
        self._pid = 0  # of the process that this call began last

    def attach(self) -> None:
        make_folder()  # It may have gone since the last message.
        kept, began, stamp = self._kept, monotonic(), program_stamp()
        retired, has_loaded = 0.0, False
        while True:
            if (lock := kept.claim()) is not None:
                if has_loaded:
                    kept.vacate()
                    os.close(lock)
                    raise RunError(f"{self._name} has ended already. Try --keep-alive 0.")
                self._launch(lock, stamp)
                retired, has_loaded = 0.0, True
            record = kept.record()
            is_own = record.get("pid") == self._pid
            if not record.get("ready"):
                retired = 0.0
                if record:
                    self._tell("note", f"Waiting for another call to load {self._options.model}.")
            elif ((has_loaded and is_own) or self._is_fit(record, stamp)) and self._greets():
                break
            elif not is_own and time() < record.get("spared_until", 0):
                pass  # Two calls that cannot share it would otherwise unload it for each other.
            elif not retired:
                kept.retire()
                retired = time()
            elif time() > max(retired, kept.lease()[0]) + _HUNG_S:
                kept.stop()
            sleep(POLL_S)
        kept.renew(self._seconds)
        self._load_s += monotonic() - began
        for kind, message in record["told"]:
            self._tell(kind, self._renamed(message, record))
        description = self._renamed(self.info.description, record)
        self.info = self.info._replace(description=description, load_s=self._load_s)

    def enable_vision(self) -> None:
        before, self._options = self._options, replace(self._options, vision=True)
        self._hides_plan = True  # The caller shows it.
        try:
            self.attach()
        except BaseException:
            self._options = before  # The next request loads it without.
            raise

    def _send(self, stack: ExitStack, route: str, body: bytes | None) -> HTTPResponse:
        if not body:
            return super()._send(stack, route, body)
        for attempt in range(_ATTEMPTS):
            if attempt:
                self.attach()  # It has been idle for too long, or was stopped or replaced.
            self._kept.renew()
            with suppress(GoneError):
                if not self._options.vision or self._kept.record().get("vision"):
                    return super()._send(stack, route, body)
        raise RunError(f"{self._name} takes no request. Try `xrun stop`, or --keep-alive 0.")

    def _refusal(self, status: int, reply: dict[str, Any]) -> XrunError:
        """The call may never have asked for a server."""
        if (error := super()._refusal(status, reply)).code == "limit_exceeded":
            advice = "This model is kept loaded. With --keep-alive 0 there is no such limit."
            error.args = (f"{error.args[0]}\n{advice}",)
        return error

    def _is_fit(self, record: dict[str, Any], stamp: str) -> bool:
        if record.get("program") != stamp:
            cause = "xrun or its environment has changed"
        elif record["files"] != files_stamp(record["watched"]):
            cause = "its files have changed"
        elif self._options.vision and not record["vision"]:
            cause = "it was kept without its vision tower"
        else:
            return True
        if not self._hides_plan:
            self._tell("note", f"Loading {self._options.model} again, since {cause}.")
        return False

    def _greets(self) -> bool:
        with suppress(XrunError):
            self.greet()
            return True
        return False

    def _renamed(self, text: str, record: dict[str, Any]) -> str:
        """The first call may have spelled the model's path in another way."""
        rest = text.removeprefix(f"{record['model']}: ")
        return text if rest == text else f"{self._options.model}: {rest}"

    def _tell(self, kind: str, message: str) -> None:
        if (kind, message) not in self._told:
            self._told.add((kind, message))
            if kind == "warning":
                self._terminal.warn(message)
            elif not self._hides_plan:
                self._terminal.note(message)

    def _launch(self, lock: int, stamp: str) -> None:
        """The child inherits the lock, and nothing of the terminal or of the caller's pipes."""
        from xrun.io.child import child_environment, command_for

        self._kept.renew(self._seconds)
        reading, writing = os.pipe()
        facts = (self._kept.lock, lock, writing, stamp, json.dumps(vars(self._options)))
        with os.fdopen(reading, "rb") as reports:
            try:
                child = subprocess.Popen(
                    command_for("xrun.cli.keeper", *facts),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[lock, writing],
                    env=child_environment(),
                    start_new_session=True,
                )
            finally:
                os.close(writing)
                os.close(lock)
            self._pid = child.pid
            try:
                with unwinding_on_kill():
                    self._await(child, reports)
            finally:
                Thread(target=child.wait, daemon=True).start()  # or it would stay as a zombie

    def _await(self, child: "subprocess.Popen[bytes]", reports: IO[bytes]) -> None:
        try:
            if not self._follow(reports):
                raise _crash(child.wait(), self._options.model)
        except BaseException:
            child.terminate()
            try:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_CLEANUP_S)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_CLEANUP_S)
                self._kept.is_alive()  # It removes what a dead process left.
            raise

    def _follow(self, reports: IO[bytes]) -> bool:
        """Show the load as a local one would be. False if the reports end before it does."""
        with ExitStack() as everything:
            bars: list[tuple[ExitStack, Advance]] = []
            for line in reports:
                match json.loads(line):
                    case {"told": [kind, message]}:
                        self._tell(kind, message)
                    case {"begin": facts}:
                        bar = everything.enter_context(ExitStack())
                        bars.append((bar, bar.enter_context(self._terminal.progress(*facts))))
                    case {"advance": amount} if bars:
                        bars[-1][1](amount)
                    case {"end": _}:
                        bars.pop()[0].close()
                    case {"failure": failure, **rest}:
                        error = read_error(failure)
                        error.add_note(str(rest.get("traceback", "")))  # for --debug
                        raise error
                    case {"ready": _}:
                        return True
        return False


def _crash(status: int, model: str) -> XrunError:
    if status == -signal.SIGKILL:
        return ModelError(
            f"The process that loaded {model} was killed, perhaps as it ran out of memory.\n"
            "Lower --max-model-len, try --quantization int4, or close programs."
        )
    ending = signal.strsignal(-status) if status < 0 else f"exit code {status}"
    return RunError(
        f"The process that loaded {model} crashed: {ending}.\nSee why with --keep-alive 0."
    )
