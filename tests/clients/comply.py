"""llm-comply's tests of the three APIs. Only `make test-comply` collects this file.

The scripted model reasons, calls a tool and takes images, so no test is left out. Those that xrun
fails on purpose must fail in the one way that is named here.
"""

import json
import os
import subprocess

import pytest

from tests.clients.running import PATIENCE_S
from tests.engine.distributed.conftest import ROOT
from tests.release.scripted import write_scripted
from tests.serve.served import Served
from xrun.settings import Settings

COMMAND = ROOT / os.environ.get("COMPLY_VENV", ".venv-comply") / "bin" / "llm-comply"
COUNTS = {"openai-chat": 9, "open-responses": 13, "anthropic": 9}
MODEL = "o3-claude-4"  # The tests of reasoning are skipped unless the name has such words.
# They send a good request without `model`, which is optional on a server of one model.
NO_MODEL = {
    key: {"HTTP 200 (expected [400, 422])"} for key in ("chat-error-handling", "error-handling")
}
# OpenAI's packages and Codex know these events by OpenAI's names, and Open Responses has others.
REASONING_EVENTS = {
    key: {f"unknown SSE event type: response.reasoning_text.{x}" for x in ("delta", "done")}
    for key in ("streaming-response", "streaming-usage")
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = write_scripted(tmp_path_factory.mktemp("scripted"))
    yield (started := Served(model, vision=True))
    started.close()


@pytest.mark.parametrize("think", [False, True])
@pytest.mark.parametrize("api", COUNTS)
def test_conformance(served, api, think):
    # Left alone, the scripted model would never close the string of a call that it does not know.
    bias = {served.llm.tokenizer.token_id('"'): 1}
    served.service.defaults = Settings(think=think, temperature=0, logit_bias=bias)
    words = ["--format", api, "-u", f"{served.url}/v1", "-k", "none", "-m", MODEL, "--json"]
    words += ["--timeout", str(PATIENCE_S)]
    # An empty environment has no proxy, so every request goes to this server.
    done = subprocess.run([COMMAND, *words], capture_output=True, text=True, env={}, check=False)
    assert done.stdout, done.stderr
    results = json.loads(done.stdout)["results"]
    assert len(results) == COUNTS[api]
    known = NO_MODEL | (REASONING_EVENTS if think else {})
    failed = {x["id"]: set(x["errors"]) for x in results if x["status"] != "passed"}
    assert failed == {x["id"]: known[x["id"]] for x in results if x["id"] in known}
