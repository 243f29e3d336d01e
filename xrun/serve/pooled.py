"""What a server does only when the model pool has started it. process.py is the parent's side."""

import ctypes
import glob
import os
import pickle
import signal
import socket
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from threading import Lock
from time import sleep, time
from typing import TYPE_CHECKING, Any

from starlette.datastructures import QueryParams
from starlette.types import ASGIApp, Receive, Scope, Send

import xrun
from xrun.errors import ModelError, TooLargeError
from xrun.serve.process import NO_ROOM, ServerSpec
from xrun.serve.registry import POLL_S, Registration, ServerEntry
from xrun.serve.server import BACKLOG
from xrun.serve.service import Service
from xrun.serve.staleness import file_patterns, files_stamp, is_local

if TYPE_CHECKING:
    from xrun.api import LLM

_PR_SET_PDEATHSIG = 1
_HEARTBEAT_S = 0.5  # between updates of the record while answers are open
_FIRST_USE_S = 2  # the least lifetime, so that the call that loaded the model still finds it
_SPARED_S = 10  # the longest that other calls wait for the first answer before replacing the server
_NEARLY_ALL = 0.9  # A plan that takes this share of its budget may have been shrunk to fit.


def read_spec() -> tuple[ServerSpec, int]:
    """The spec and the lock's descriptor, as `ModelProcess` sends them."""
    spec, lock = pickle.load(sys.stdin.buffer)
    os.set_inheritable(lock, False)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # `end_process` sends it, also under nohup.
    if spec.router:
        os.set_inheritable(spec.router.store, False)
        # Linux now kills this process when the router dies, unless that has happened already.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != spec.router.pid:
            sys.exit()
    return spec, lock


def listen(entry: ServerEntry) -> socket.socket:
    with entry.address() as address:
        listener = socket.create_server(address, family=socket.AF_UNIX, backlog=BACKLOG)
    entry.socket.chmod(0o600)
    return listener


def plan_beside_others(make: Callable[[], "LLM"], spec: ServerSpec, own: Registration) -> "LLM":
    """Plan the model, and fail with NO_ROOM if the router must first unload another.

    A model gets the plan that it would get alone. So a plan is also refused if the other models'
    memory may have cost it context or its vision tower.
    """
    from xrun.devices.device import choose_devices

    if spec.router is None:
        return make()
    options, room = spec.engine, spec.router.room
    ranks, capacity = Counter[str](), Counter[str]()
    devices = choose_devices(options.device, options.tensor_parallel_size)
    for device in devices:
        memory = "cpu" if device.is_integrated else device.id  # An integrated GPU uses host RAM.
        ranks[memory] += 1
        capacity[memory] += device.budget(spec.router.share)
    own.publish(capacity=capacity)
    has_neighbours = bool(room.keys() & ranks.keys())
    no_room = ModelError("The model does not fit beside the others.", code=NO_ROOM)
    try:
        llm = make()
    except ModelError as error:
        if not has_neighbours:
            raise
        with suppress(TooLargeError):  # This raises if the model is damaged or unsupported.
            small = {"device": "cpu", "backend": "torch", "max_num_seqs": 1, "max_model_len": 16}
            xrun.make_plan(options.model, revision=options.revision, **small)  # type: ignore[arg-type]
        raise no_room from error
    plan = llm.plan
    sizes = {memory: count * plan.memory.total for memory, count in ranks.items()}
    own.publish(sizes=sizes)
    lacks_free_memory = any(x.usable < x.total * options.gpu_memory_utilization for x in devices)
    fills_budget = plan.memory.total > _NEARLY_ALL * plan.memory.available
    lacks_tower = plan.takes_images and not (plan.vision or spec.server.language_model_only)
    may_be_shrunk = lacks_free_memory and (fills_budget or lacks_tower)
    is_too_large = any(size > room.get(memory, size) for memory, size in sizes.items())
    if has_neighbours and (may_be_shrunk or is_too_large):
        raise no_room
    return llm


def load_and_stamp(llm: "LLM") -> dict[str, object]:
    """Load the weights, and return what tells a later call whether their files have changed."""
    from xrun.plan.models import open_drafter
    from xrun.prompt.template_file import read_template

    checkpoints = [each for each in (llm.checkpoint, open_drafter(llm.plan)) if each]
    watched = [pattern for each in checkpoints for pattern in file_patterns(each)]
    template = llm.options.chat_template
    if template:
        watched.append(glob.escape(template))
    stamp = files_stamp(watched)
    llm.load_weights()
    if not all(is_local(each.name) for each in checkpoints):  # The load may have downloaded files.
        stamp = files_stamp(watched)
    if template and read_template(template) != llm.tokenizer.transformers.chat_template:
        stamp = ""  # The template has changed since it was read, so the next call loads again.
    return {"watched": watched, "files": stamp}


class KeepAliveTimer:
    """ASGI middleware that notes each request's time. `?keep_alive=SECONDS` sets the idle limit."""

    def __init__(self, app: ASGIApp, spec: ServerSpec, own: Registration) -> None:
        self._app, self._own, self._has_router = app, own, spec.router is not None
        self._seconds, self._last_used = spec.keep_alive_s, time()
        own.publish(last_used=time(), spared_until=time() + _SPARED_S)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != "/metrics":
            self._last_used = time()
        seconds = QueryParams(scope["query_string"]).get("keep_alive")
        if seconds and not self._has_router:  # A router's clients may not set the idle limit.
            self._seconds = float(seconds)
            self._own.publish(last_used=time(), keep_alive_s=self._seconds)
        await self._app(scope, receive, send)

    def watch(self, service: Service, stop: Callable[[], None]) -> None:
        """Publish the server's use, and stop it once it is idle or its socket has been removed.

        This goes on while the server drains, so that its successor can tell work from a hang.
        """
        own, earliest, last_answer = self._own, time() + _FIRST_USE_S, service.last_used
        is_stopping = False
        while not service.fault:
            if service.open_answers or service.last_used != last_answer:
                self._last_used, last_answer = time(), service.last_used
                if own.record["spared_until"]:
                    own.publish(spared_until=0)
            if self._last_used > own.record["last_used"] + _HEARTBEAT_S:
                own.publish(last_used=self._last_used)
            is_idle = not service.open_answers and time() > self._last_used + self._seconds
            # A router unloads its own models, since only it knows of requests on their way here.
            is_due = is_idle and time() > earliest and not self._has_router
            if not is_stopping and (is_due or not own.has_socket):
                is_stopping = True
                stop()
            sleep(POLL_S)


class RouterStore:
    """Calls the router's `ResponseStore`, so that a response's id outlives its model's process."""

    def __init__(self, descriptor: int) -> None:
        self._pipe, self._mutex = Connection(descriptor), Lock()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: object) -> Any:
            with self._mutex:
                self._pipe.send((method, arguments))
                return self._pipe.recv()

        return call
