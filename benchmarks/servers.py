"""Servers as child processes, each on a free port of loopback."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from xrun.client import Client
from xrun.errors import RunError

STOP_S = 60


class Running(NamedTuple):
    process: psutil.Popen
    url: str
    log: Path


def xrun_server(*words: object) -> AbstractContextManager[Running]:
    return running(sys.executable, "-m", "xrun", "serve", *words)


@contextmanager
def running(*words: object) -> Iterator[Running]:
    """Start a server, and wait until /health answers. It must take --host and --port."""
    command = [*map(str, words), "--host", "127.0.0.1", "--port", "0"]
    with tempfile.NamedTemporaryFile() as file:
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        try:
            yield _wait(process, Path(file.name))
        except RunError as error:
            lines = Path(file.name).read_text(errors="replace").splitlines()[-8:]
            raise RunError("\n".join([str(error), "The server's log ends:", *lines])) from error
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
                if psutil.wait_procs([process], STOP_S)[1]:
                    process.kill()


def _wait(process: psutil.Popen, log: Path) -> Running:
    while process.poll() is None:
        found = re.search(r"(http://127\.0\.0\.1:[1-9]\d*)\D", log.read_text(errors="replace"))
        if found:
            with suppress(RunError):
                Client(found[1]).ask("/health")
                return Running(process, found[1], log)
        time.sleep(0.2)
    raise RunError(f"{Path(process.args[0]).name} ended with {process.returncode} as it started.")
