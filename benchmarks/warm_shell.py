"""How long a whole `xrun chat` call takes with a kept model, beside a cold one and llama.cpp's."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gguf_files import GgufFiles
from xrun.api import LLM
from xrun.options import DEFAULT_MODEL, EngineOptions

TOKENS = 8
LLAMA_CPP = """
import os, sys, llama_cpp
threads = len(os.sched_getaffinity(0))
llm = llama_cpp.Llama(sys.argv[1], n_threads=threads, n_threads_batch=threads, verbose=False)
tokens = list(map(int, sys.argv[3:]))
for _, token in zip(range(int(sys.argv[2])), llm.generate(tokens, temp=0)):
    print(token, flush=True)
"""


def timed(*arguments: object) -> tuple[float, bytes]:
    start = time.perf_counter()
    out = subprocess.check_output([sys.executable, *map(str, arguments)], stdin=subprocess.DEVNULL)
    return time.perf_counter() - start, out


def chat(model: str, prompt: str, keep_alive: str) -> tuple[float, float]:
    """The call's seconds, and the model's own: from the request to its last token."""
    options = ["--max-tokens", TOKENS, "--ignore-eos", "--temperature", 0, "--json", "--quiet"]
    # Neither side has seen any of the prompt before.
    options += ["--no-enable-prefix-caching", "--keep-alive", keep_alive]
    seconds, out = timed("-m", "xrun", "chat", "-m", model, *options, prompt)
    timings = json.loads(out)["timings"]
    return seconds, timings["ttft_s"] + (TOKENS - 1) / timings["decode_tokens_per_s"]


def main() -> None:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xrun-benchmarks"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    model, prompt = options.model, "Hello"
    gguf = GgufFiles(model, cache).path("F16")
    tokens = LLM(EngineOptions(model=model)).encode(prompt)
    os.environ.pop("XRUN_SERVER", None)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XRUN_RUNTIME_DIR"] = folder  # The user's own kept models stay as they are.
        try:
            for _ in range(options.runs + 1):
                warm, own = chat(model, prompt, "10m")
                cold, _ = chat(model, prompt, "0")
                llama, _ = timed("-c", LLAMA_CPP, gguf, TOKENS, *tokens)
                rows.append((warm, own, warm - own, cold, llama))
        finally:
            timed("-m", "xrun", "stop", "--quiet")
    warm, own, added, cold, llama = map(statistics.median, zip(*rows[1:], strict=True))
    print(f"{model}: {len(tokens)} tokens in, {TOKENS} out, medians of {options.runs}")
    print(f"warm xrun chat    {warm:.2f} s: the model's own {own:.2f} s, and {added:.2f} s added")
    print(f"cold xrun chat    {cold:.2f} s")
    print(f"llama-cpp-python  {llama:.2f} s")


if __name__ == "__main__":
    main()
