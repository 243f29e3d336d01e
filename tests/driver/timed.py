"""Lets a load time its kernels' variants on a stub card, at their real sizes."""

import os

from xrun.kernels.op import Launch
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.selfcheck import variant_times

_seconds = SyclBackend._seconds


def by_the_clock(backend, choice, ops):
    """Only the card gets the launches, since the CPU would take minutes over their arithmetic."""

    def launches(*arguments):
        return (item for item in choice.variant.lower(*arguments) if isinstance(item, Launch))

    alone = choice._replace(variant=choice.variant._replace(lower=launches))
    backend.queue.computes = False
    try:
        return _seconds(backend, alone, ops)
    finally:
        backend.queue.computes = True


def by_the_launch(backend, choice, ops):
    """The stub's time for a launch, without the host's noise, which would pick at random."""
    by_the_clock(backend, choice, ops)
    work = list(choice._replace(op=ops[0]).lower(Workspace(backend.queue.device)))
    return len(ops) * len(work) * int(os.environ.get("STUB_US", "10")) / 1e6


def count_as_a_gpu(queue_type):
    """The stub's tensors are on the CPU, so xrun would take it for the CPU device."""
    variant_times.is_timed = lambda queue: isinstance(queue, queue_type)
    SyclBackend._seconds = by_the_launch
