"""A program that holds a model, and has signal handlers and forked children of its own."""

import ctypes
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import xrun
from xrun.errors import XrunError

PATIENCE_S = 20


def dispositions():
    """Each signal's handler and whether it restarts calls, as the kernel has them."""
    found = []
    for number in sorted(signal.valid_signals()):
        action = (ctypes.c_uint64 * 19)()
        ctypes.CDLL(None).sigaction(number, None, action)
        found.append((number, action[0], action[17] & 0x10000000))
    return found


def in_a_fork(job):
    """The child leaves as a script does, through every finalizer."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        signal.alarm(PATIENCE_S)
        try:
            job()
        except XrunError as error:
            os.write(writer, str(error).encode())
        sys.exit(0)
    os.close(writer)
    return os.waitpid(pid, 0)[1], os.read(reader, 1000).decode()


def main(model, ranks):
    def load():
        return xrun.load(model, device="cpu", tensor_parallel_size=ranks, max_model_len=64)

    def answer():
        return llm.generate("Hello", raw=True, max_tokens=4, temperature=0, ignore_eos=True).text

    fired = []
    signal.signal(signal.SIGUSR1, lambda *_: fired.append(True))
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)  # A run in the background ignores it.
    before = dispositions()
    with ThreadPoolExecutor() as pool:  # where Python's own `signal` could restore nothing
        llm = pool.submit(load).result()
    first = answer()
    changed = [old[0] for old, new in zip(before, dispositions(), strict=True) if old != new]
    signal.raise_signal(signal.SIGUSR1)
    jobs = {"load": load, "generate": answer, "unload": llm.unload_weights, "exit": lambda: None}
    forks = {name: in_a_fork(job) for name, job in jobs.items()}
    facts = {"changed": changed, "fired": fired, "forks": forks}
    print(json.dumps(facts), flush=True)
    print(json.dumps([first, answer()]), flush=True)
    llm.unload_weights()
    signal.raise_signal(signal.SIGQUIT)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
