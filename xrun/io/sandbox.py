"""Light processes for work whose cost a client's input decides, under limits of time and memory.

One small interpreter starts on first use, and every sandbox is a fork of it or of another sandbox.
A fork takes milliseconds, and begins with all that earlier calls left in its parent's modules.
This guards against runaway work. It is no barrier to code that means harm.
"""

import gc
import os
import pickle
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib import import_module
from io import BufferedReader, FileIO
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, NoReturn, Self, TypeVar, TypeVarTuple

from xrun.errors import RunError, XrunError, first_line
from xrun.io.child import child_environment, command_for, running

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_DEADLINE_S = 120  # for a process that is stopped or starved, and so never reaches its limit
_STACK_MIB = 8
_BUFFER_BYTES = 2**16  # One read takes a mask.


class Quota(NamedTuple):
    seconds: float  # of processor time for each call, so that a busy machine changes no verdict
    mib: int  # beyond what the process had at its first limited call
    niceness: int = 0


class LimitError(XrunError):
    """A call passed a limit, which ended its sandbox. The message is a phrase: "takes over 5 s"."""


class Sandbox:
    """It ends when it is closed or dropped. Threads may share `fork`, but not the calls."""

    def __init__(self, link: socket.socket, parent: "Sandbox | None" = None) -> None:
        self._link, self._parent = link, parent  # The parent reports how this one ended.
        self._quota: Quota | None = None
        self._deadline = 0.0
        self._replies = BufferedReader(FileIO(link.fileno(), closefd=False), _BUFFER_BYTES)
        self.close = weakref.finalize(self, link.close)

    @classmethod
    def start(cls, *modules: str) -> Self:
        """A new interpreter, which imports these modules for all its forks."""
        ours, theirs = _socket_pair()
        sandbox, stack = cls(ours), ExitStack()
        with theirs:
            # Each of malloc's arenas would take 64 MiB of the limit.
            environment = child_environment() | {"MALLOC_ARENA_MAX": "1"}
            command = command_for(__name__, theirs.fileno(), *modules)
            options = {"stdout": subprocess.DEVNULL, "pass_fds": [theirs.fileno()]}
            stack.enter_context(running(command, env=environment, **options))
        weakref.finalize(sandbox, _stop, stack, os.getpid())
        return sandbox

    @property
    def is_alive(self) -> bool:
        """For one that has no call open."""
        return self.close.alive and not self._is_readable(0)

    def fork(self) -> "Sandbox":
        """Returns at once. If this one has ended, the fork's first call fails."""
        ours, theirs = _socket_pair()
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._link, [b"f"], [theirs.fileno()], socket.MSG_NOSIGNAL)
        return Sandbox(ours, self)

    def call(
        self, quota: Quota | None, function: Callable[[*Arguments], T], *arguments: *Arguments
    ) -> T:
        self.send(quota, function, *arguments)
        result: T = self.receive()
        return result

    def send(
        self, quota: Quota | None, function: Callable[[*Arguments], Any], *arguments: *Arguments
    ) -> None:
        """Begin a call. Its `receive` must come before the next."""
        self._quota, self._deadline = quota, monotonic() + _DEADLINE_S
        message = b"c" + pickle.dumps((quota, function, arguments))
        with suppress(ConnectionError):  # `receive` gives the reason.
            self._link.sendall(message, socket.MSG_NOSIGNAL)

    def has_reply(self, wait_s: float) -> bool:
        """Whether `receive` would not wait."""
        return self._is_readable(wait_s) or monotonic() > self._deadline

    def receive(self) -> Any:
        if not self._is_readable(max(self._deadline - monotonic(), 0)):
            raise _failure(f"gave no answer in {_DEADLINE_S} s")
        try:
            kind, value = pickle.load(self._replies)
        except (EOFError, ConnectionError, pickle.UnpicklingError) as error:
            raise _failure("has ended") from error
        if kind == "signal":
            raise _breach(value, self._quota)
        if kind == "error":
            raise value
        return value

    def _is_readable(self, wait_s: float) -> bool:
        poll = select.poll()
        poll.register(self._link, select.POLLIN)
        return bool(poll.poll(wait_s * 1000))


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for each in pair:
        each.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    return pair


def _stop(stack: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # A fork of the host program shares the process.
        stack.close()


def _failure(what: str) -> RunError:
    return RunError(f"A child process of xrun {what}.\nAsk again. If that recurs, report it.")


def _breach(number: int, quota: Quota | None) -> XrunError:
    if quota and number == signal.SIGPROF:
        return LimitError(f"takes over {quota.seconds:g} s of processor time")
    if quota and number == signal.SIGABRT:  # Rust aborts when an allocation fails.
        return LimitError(f"takes over {quota.mib} MiB of memory")
    if quota and number == signal.SIGSEGV:
        return LimitError("nests deeper than the stack allows")
    return _failure(f"was ended ({signal.strsignal(number)})")


class _Server:
    """The side of the sandbox's own process."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._forks: dict[int, socket.socket] = {}  # their ends of their links, by process id
        self._base = 0  # bytes of address space before the first limited call

    def run(self) -> NoReturn:
        signal.signal(signal.SIGCHLD, lambda *_: self._reap(os.WNOHANG))
        with suppress(ConnectionError):
            while self._serve():
                pass
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._reap(0)  # Orphans would stay as zombies in a container without an init.
        os._exit(0)

    def _serve(self) -> bool:
        kind, descriptors, _, _ = socket.recv_fds(self._link, 1, 1)
        if descriptors:
            self._fork(socket.socket(fileno=descriptors[0]))
        elif kind == b"c":
            with self._link.makefile("rb") as stream:
                call = pickle.load(stream)
            self._link.sendall(pickle.dumps(self._reply(*call)))
        return bool(kind)

    def _fork(self, link: socket.socket) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])  # until the fork is listed
        try:
            pid = os.fork()
        except OSError as error:
            _last_word(link, "error", _failure(f"could not start ({error.strerror})"))
        else:
            if pid:
                self._forks[pid] = link
            else:
                for each in (self._link, *self._forks.values()):
                    each.close()
                self._link, self._forks, self._base = link, {}, 0
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def _reap(self, options: int) -> None:
        # A signal that comes during this handler runs it again, and may leave no fork to wait for.
        with suppress(ChildProcessError):
            while self._forks:
                pid, status = os.waitpid(-1, options)
                if not pid:
                    return
                if os.WIFSIGNALED(status):
                    _last_word(self._forks[pid], "signal", os.WTERMSIG(status))
                self._forks.pop(pid).close()

    def _reply(
        self, quota: Quota | None, function: Callable[..., object], arguments: tuple[object, ...]
    ) -> tuple[str, object]:
        usual_limit = resource.getrlimit(resource.RLIMIT_AS)
        try:
            if quota:
                self._impose(quota)
            if not (quota and quota.niceness):
                return "value", function(*arguments)
            # On Linux each thread has its own priority, so later calls and forks keep the usual.
            with ThreadPoolExecutor(1, initializer=os.nice, initargs=(quota.niceness,)) as pool:
                return "value", pool.submit(function, *arguments).result()
        except MemoryError:
            return "signal", signal.SIGABRT
        except RecursionError:
            return "signal", signal.SIGSEGV
        except XrunError as error:
            return "error", error
        except BaseException as error:  # A panic of Rust's is no `Exception`.
            return "error", _failure(f"failed ({type(error).__name__}: {first_line(error)})")
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            resource.setrlimit(resource.RLIMIT_AS, usual_limit)  # The reply needs memory too.

    def _impose(self, quota: Quota) -> None:
        self._base = self._base or address_space()
        _limit(resource.RLIMIT_AS, self._base + quota.mib * 2**20)
        signal.setitimer(signal.ITIMER_PROF, quota.seconds)  # Its signal ends the process.


def address_space() -> int:
    """This process's, in bytes."""
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def _limit(kind: int, most: int) -> None:
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))


def _last_word(link: socket.socket, kind: str, value: object) -> None:
    with link, suppress(OSError):
        link.send(pickle.dumps((kind, value)), socket.MSG_DONTWAIT)


def _main(descriptor: str, *modules: str) -> NoReturn:
    for module in modules:
        import_module(module)
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_STACK, _STACK_MIB * 2**20)
    threading.stack_size(_STACK_MIB * 2**20)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    with suppress(OSError):  # If memory runs out all the same, Linux ends a sandbox first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    gc.freeze()  # Otherwise a collection would copy all the objects' pages into each fork.
    _Server(socket.socket(fileno=int(descriptor))).run()


if __name__ == "__main__":
    _main(*sys.argv[1:])
