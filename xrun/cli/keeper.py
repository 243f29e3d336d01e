"""The process that keeps a model loaded. Until it serves, it reports to the call that began it."""

import glob
import json
import os
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic, sleep, time
from typing import TYPE_CHECKING, Any, NoReturn

from xrun.cli.loading import open_llm
from xrun.cli.main import explain, own_the_process
from xrun.cli.terminal import Terminal
from xrun.errors import RunError, XrunError, XrunWarning
from xrun.io.files import replacing
from xrun.options import EngineOptions
from xrun.progress import Advance
from xrun.protocols.native import write_error
from xrun.serve.kept import Kept
from xrun.serve.options import ServerOptions
from xrun.serve.staleness import files_stamp, full_name
from xrun.settings import Settings

if TYPE_CHECKING:
    from xrun.api import LLM
    from xrun.checkpoint import Checkpoint
    from xrun.serve.service import Service

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_DRAIN_S = 3600  # A model that is replaced finishes other calls' answers first.
_RENEW_S = 0.5
_FIRST_USE_S = 2  # However short its time, the call that loaded it must find it there.
_SPARED_S = 10  # Until its first answer, but no longer than this, no other call replaces it.


class _Relay(Terminal):
    """Sends the first call what a local one would show, and notes it down for later ones."""

    def __init__(self, kept: Kept, pipe: int, record: dict[str, Any]) -> None:
        super().__init__()
        self._kept, self._pipe = kept, pipe
        self._record: dict[str, Any] = record | {"told": []}
        self._lock = threading.RLock()

    def note(self, message: str) -> None:
        self._keep("note", message)

    def warn(self, message: str) -> None:
        self._keep("warning", message)

    @contextmanager
    def progress(self, label: str, total: int, unit: str, done: int = 0) -> Iterator[Advance]:
        self.send({"begin": [label, total, unit, done]})
        try:
            yield lambda amount: self.send({"advance": amount})
        finally:
            self.send({"end": True})

    def send(self, message: object) -> None:
        with self._lock, suppress(OSError):  # The call may have gone.
            os.write(self._pipe, json.dumps(message).encode() + b"\n")

    def record(self, **facts: object) -> None:
        with self._lock, replacing(self._kept.record_file) as file:
            self._record |= facts
            file.write(json.dumps(self._record).encode())

    def _keep(self, kind: str, message: str) -> None:
        self.record(told=[*self._record["told"], [kind, message]])
        self.send({"told": [kind, message]})


def main() -> NoReturn:
    lock, descriptor, pipe, stamp, given = sys.argv[1:]
    kept, options = Kept(Path(lock)), EngineOptions(**json.loads(given))
    names = {"model": options.model, "full_name": full_name(options.model)}
    relay = _Relay(kept, int(pipe), names | {"pid": os.getpid(), "program": stamp})
    for inherited in (descriptor, pipe):
        os.set_inheritable(int(inherited), False)
    own_the_process()
    XrunError.names = {}
    warnings.showwarning = lambda message, category, *place: _show(relay, message, category)
    llm, failure = None, None
    try:
        _on_signals(_interrupt)
        relay.record()
        llm = open_llm(options, relay)
        _load(llm, relay)
        _serve(llm, kept, relay)
    except KeyboardInterrupt:
        failure = write_error(RunError("The model was stopped while it loaded. Ask again."))
    except Exception as cause:
        failure = write_error(explain(cause)) | {"traceback": traceback.format_exc()}
    finally:
        _on_signals(signal.SIG_IGN)
        kept.retire()
        if failure:
            relay.send(failure)
        with suppress(Exception):
            if llm:
                llm.unload_weights()
        kept.vacate()
        os._exit(0)  # An orderly exit would wait for the device, which may be stuck.


def _show(relay: _Relay, message: Warning | str, category: type[Warning]) -> None:
    """What a worker finds in one call's prompt is not for the others."""
    is_worker = threading.current_thread().name.startswith("xrun-prepare")
    if issubclass(category, XrunWarning) and not is_worker:
        relay.warn(str(message))


def _on_signals(handler: Any) -> None:
    for number in _SIGNALS:
        signal.signal(number, handler)


def _interrupt(number: int, frame: object) -> None:
    _on_signals(lambda *_: None)  # The load cleans up once.
    raise KeyboardInterrupt


def _files_of(checkpoint: "Checkpoint") -> tuple[list[str], bool]:
    """Patterns for all that makes it up, and whether it is local."""
    from xrun.checkpoint.gguf.names import parts_of
    from xrun.checkpoint.layout import SMALL_FILES

    folder, files = checkpoint.folder.absolute(), [*SMALL_FILES, "*.safetensors"]
    if checkpoint.path != checkpoint.folder:  # GGUF files share their folder with other models.
        files = [*map(glob.escape, parts_of(str(checkpoint.path.relative_to(checkpoint.folder))))]
    watched = [f"{glob.escape(str(folder))}/{each}" for each in files]
    if not (is_local := full_name(checkpoint.name).startswith("/")):
        watched.append(f"{glob.escape(str(folder.parents[1]))}/refs/*")  # A pull moves a branch.
    return watched, is_local


def _load(llm: "LLM", relay: _Relay) -> None:
    from xrun.plan.models import open_drafter
    from xrun.prompt.template_file import read_template

    found = [_files_of(each) for each in (llm.checkpoint, open_drafter(llm.plan)) if each]
    watched, is_local = [x for own, _ in found for x in own], all(local for _, local in found)
    template = llm.options.chat_template
    watched += [glob.escape(template)] if template else []
    before = files_stamp(watched)
    llm.load_weights()
    files = before if is_local else files_stamp(watched)  # Loading may have downloaded them.
    if template and read_template(template) != llm.tokenizer.transformers.chat_template:
        files = ""  # It changed during the load, so the next call loads again.
    relay.record(
        watched=watched,
        files=files,
        bytes=llm.plan.memory.total * llm.plan.tensor_parallel_size,
        description=llm.plan.describe(),
        plan=llm.plan.brief(),
        vision=bool(llm.plan.vision),
        takes_images=llm.plan.takes_images,
    )


def _serve(llm: "LLM", kept: Kept, relay: _Relay) -> None:
    from xrun.serve.app import make_app
    from xrun.serve.server import Server
    from xrun.serve.service import Service

    service = Service(llm, Settings(), ServerOptions(shutdown_timeout=_DRAIN_S))
    app = make_app(service, True, lambda line: None, lambda error: None)
    with kept.address() as address:
        listener = socket.create_server(address, family=socket.AF_UNIX, backlog=2048)
    kept.socket.chmod(0o600)
    server = Server(service, app, listener)
    _on_signals(lambda number, frame: server.stop(number))
    kept.renew()
    relay.record(ready=True, spared_until=time() + _SPARED_S)
    relay.send({"ready": True})
    threading.Thread(target=_renew_while_busy, args=(service, kept), daemon=True).start()
    server.run(_is_done(service, kept, relay))


def _renew_while_busy(service: "Service", kept: Kept) -> None:
    """Also while it drains, so that the call that replaces it can tell work from a hang."""
    seen = service.last_used
    while not service.stepper.fault:
        if service.open_answers or service.last_used != seen:
            seen = service.last_used
            kept.renew()
        sleep(_RENEW_S)


def _is_done(service: "Service", kept: Kept, relay: _Relay) -> Callable[[], bool]:
    earliest, began, is_spared = time() + _FIRST_USE_S, service.last_used, True

    def is_done() -> bool:
        nonlocal is_spared
        if is_spared and (service.open_answers or service.last_used != began):
            is_spared = False
            with suppress(OSError):  # The time runs out in any case.
                relay.record(spared_until=0)
        used, seconds = kept.lease()
        is_idle = not service.open_answers and monotonic() > service.last_used + seconds
        return not kept.socket.exists() or (is_idle and time() > max(used + seconds, earliest))

    return is_done


if __name__ == "__main__":
    main()
