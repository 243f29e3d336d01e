"""Runs an xrun command through Intel's real GPU driver, on stub cards. Start it with ./python."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from tests.driver.cards import all_cards
from tests.driver.machine import STUB_CARDS, Machine
from xrun.cli.main import main, own_the_process


def card_names(text):
    names = text.lower().split(",")
    if not set(names) <= STUB_CARDS.keys():
        raise argparse.ArgumentTypeError(f"a CARD is one of {', '.join(STUB_CARDS)}")
    return names


def run():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", type=card_names, default=["b70"], help="such as b70,b580")
    parser.add_argument("--taken", type=int, default=0, help="the MiB that a desktop holds of each")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="xrun's command line")
    arguments = parser.parse_args()
    # What is tuned on a stub must not reach the user's own cache.
    os.environ.setdefault("XRUN_CACHE", str(Path(os.environ["STUB_DRIVER"], "cache")))
    with tempfile.TemporaryDirectory() as sysroot:
        os.environ["XRUN_SYSROOT"] = sysroot
        for name in arguments.cards:
            Machine(sysroot).plug(name, taken_mib=arguments.taken)
        own_the_process()
        code = main(arguments.command)
        # The other ranks' launches are counted in their own processes.
        used = [card for card in all_cards() if card.launches()] or all_cards()
        counts = [f"{card.name}: {card.launches():,} launches" for card in used]
    summary = "; ".join(counts) or "No card: 0 launches"
    print(f"{summary} reached the stub. The CPU did the arithmetic.", file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(code)  # An orderly exit could wait on a card that was reset.


if __name__ == "__main__":
    run()
