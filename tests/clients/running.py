"""Servers and clients as processes. `make test-clients` names the clients' environment."""

import os
import re
import subprocess
import time
from contextlib import contextmanager

from tests.engine.distributed.conftest import ROOT

CLIENTS = ROOT / os.environ.get("CLIENTS_VENV", ".venv-clients")
PATIENCE_S = 600  # Only a hang takes this long.
OFFLINE = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-")


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def log(self):
        return self._log.read_text()

    @property
    def url(self):
        return re.search(r"http://127\.0\.0\.1:\d+", self.log)[0]

    def assert_refused_nothing(self, since=0):
        """Clients carry on after many a refusal, so their own success does not show this."""
        statuses = re.findall(r"POST .* (\d{3}) in", self.log[since:])
        assert set(statuses) == {"200"}, self.log


@contextmanager
def serving(folder, *command):
    with (log := folder / "server.log").open("w") as file:
        words = [*map(str, command), "--port", "0"]
        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stderr=file, cwd=ROOT)
    try:
        server = Server(process, log)
        for _ in range(PATIENCE_S):
            if "Serving" in server.log or process.poll() is not None:
                break
            time.sleep(1)
        assert "Serving" in server.log, server.log
        yield server
        process.terminate()
        assert process.wait(PATIENCE_S) == 0, server.log
    finally:
        process.kill()


def run(folder, *command, env):
    """Its standard output."""
    done = subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        cwd=folder,
        env=env,
        timeout=PATIENCE_S,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
