"""What each kernel asks of the card. Sizes come from its launch, and counts from its assembly."""

from dataclasses import replace
from importlib import import_module
from pkgutil import iter_modules

from benchmarks.xe.assembly import Listing
from benchmarks.xe.demands.elementwise import elementwise
from benchmarks.xe.reckoning import Demand
from xrun.kernels.op import Launch, Op

_MODULES = [import_module(f"{__name__}.{each.name}") for each in iter_modules(__path__)]


def of_launch(op: Op, launch: Launch, listing: Listing, context: int) -> Demand:
    """By the function that has the name of its file. `context` is the length of each sequence."""
    found = (getattr(module, launch.kernel.file, None) for module in _MODULES)
    demand = next(filter(None, found), elementwise)(op, launch, listing, context)
    return replace(demand, local_bytes=listing.note("slm_size"))
