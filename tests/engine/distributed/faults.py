"""Faults to run on one rank, inside its next step: `faults.plant(engine, 1, faults.die)`."""

import inspect
import itertools
import os
import signal
import sys
import threading
import time
from functools import partial

from xrun.engine.batch import CopyPage
from xrun.models.cache_config import CacheGroup


class Fault(CopyPage):
    """A command that goes off when the runner of that rank reads it, and then copies nothing."""

    @property
    def source(self):
        _, rank, fault = self
        if sys._getframe(2).f_locals["self"].program.group.rank == rank:
            fault()
        return 0

    target = 0


def plant(engine, rank, fault):
    engine.scheduler.kv_cache.commands.append(Fault(CacheGroup.FULL, rank, fault))


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise ValueError("a rigged fault")


def stick():
    """The process lives and has a heartbeat, as it does when its device never answers."""
    threading.Event().wait()


def _in_mid_sum(fault):
    """Lets the step's first sum pass, and strikes while the peers' kernels wait for the second."""
    from xrun.kernels.runtime.queue import Queue

    submit, sends = Queue.submit, itertools.count()

    def submit_or_strike(queue, launch, segment=None):
        if launch.name == "send" and next(sends) == 1:
            fault()
        submit(queue, launch, segment)

    Queue.submit = submit_or_strike


freeze_in_mid_sum, die_in_mid_sum, stick_in_mid_sum = (
    partial(_in_mid_sum, x) for x in (freeze, die, stick)
)


def interrupt_parent():
    os.kill(os.getppid(), signal.SIGINT)


def interrupt_a_stall():
    """On rank 0: Ctrl-C twice, in a step that never ends."""
    main, deferring = threading.main_thread().ident, signal.getsignal(signal.SIGINT)
    signal.pthread_kill(main, signal.SIGINT)
    while not inspect.getclosurevars(deferring).nonlocals["frames"]:  # Two at once count as one.
        time.sleep(0.01)
    signal.pthread_kill(main, signal.SIGINT)
    stick()


def suspend_parent():
    """For longer than the deadline of 5 s."""
    os.kill(os.getppid(), signal.SIGSTOP)
    time.sleep(7)
    os.kill(os.getppid(), signal.SIGCONT)
    time.sleep(0.5)  # The parent looks at the step a few more times before it ends.


def interrupt():
    """On rank 0."""
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
