"""Times an all-reduce between two CPU ranks, through host memory and through gloo in turns."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.turns import seconds_of, take_turns
from xrun.engine.distributed.channel import SharedChannel
from xrun.engine.distributed.collectives import Distributed, host_all_reduce

HOST, GLOO = "host memory", "gloo"


def measure(
    channel: SharedChannel, store: str, arguments: argparse.Namespace
) -> dict[str, list[float]]:
    """The seconds that each call took on this rank."""
    torch.set_num_threads(1)
    paths = {
        HOST: partial(host_all_reduce, channel),
        GLOO: Distributed(dist.FileStore(store, 2), channel.rank, 2, torch.device("cpu")),
    }
    tensor = torch.empty(arguments.bytes // 4)
    values = tensor.numpy()

    def turn(name: str) -> list[float]:
        channel.exchange()
        seconds, reduce = [], partial(paths[name], tensor)
        for _ in range(arguments.repeats):
            values.fill(channel.rank + 1)
            seconds.append(seconds_of(reduce))
        if not (values == 3).all():
            raise SystemExit(f"The sum through {name} is wrong.")
        return seconds

    turns = take_turns({name: partial(turn, name) for name in paths}, arguments.turns, warm_ups=1)
    channel.exchange()
    return {name: list(chain(*own)) for name, own in turns.items()}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.collectives", description=__doc__)
    parser.add_argument("--bytes", type=int, default=8192)
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=200, help="calls in a turn")
    parser.add_argument("--follow", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    if arguments.bytes < 4 or min(arguments.turns, arguments.repeats) < 1:
        parser.error("--bytes must be 4 or more, and --turns and --repeats 1 or more")
    if arguments.follow:
        descriptor, store = arguments.follow
        measure(SharedChannel(int(descriptor), 1, 2), store, arguments)
        return
    channel = SharedChannel.create(2)
    with tempfile.TemporaryDirectory() as folder:
        store = str(Path(folder) / "store")
        words = [
            sys.executable,
            "-m",
            __spec__.name,
            *argv,
            "--follow",
            str(channel.descriptor),
            store,
        ]
        with subprocess.Popen(words, pass_fds=[channel.descriptor]) as worker:
            try:
                seconds = measure(channel, store, arguments)
            finally:
                worker.kill()
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    cores = len(os.sched_getaffinity(0))
    print(f"{arguments.bytes:,} bytes, 2 ranks on {cores} CPUs, {len(seconds[HOST]):,} calls each")
    for name, median in medians.items():
        mean = statistics.mean(seconds[name])
        print(f"{name:<20}{1e6 * median:>8.1f} µs median{1e6 * mean:>10.1f} µs mean")
    print(f"{f'{GLOO} / {HOST}':<20}{medians[GLOO] / medians[HOST]:>8.1f}")


if __name__ == "__main__":
    main(sys.argv[1:])
