"""The stub's cards as SYCL shows them, through Intel's real driver. This imports no torch."""

import ctypes
import os
from ctypes import byref, c_char, c_size_t, c_ubyte, c_uint64, c_void_p
from functools import cache
from pathlib import Path


class Description(ctypes.Structure):
    _fields_ = (
        ("name", c_char * 128),
        ("uuid", c_ubyte * 16),
        ("bus", c_uint64),
        ("pci_id", c_uint64),
        ("is_integrated", c_uint64),
        ("total_memory", c_uint64),
        ("narrowest_sub_group", c_uint64),
    )


class Card:
    def __init__(self, sycl_index):
        self.description = Description()
        _sycl().card_describe(sycl_index, byref(self.description))
        self.name, self.bus = self.description.name.decode(), self.description.bus
        self.queue_address = _sycl().card_queue(sycl_index)

    def allocate(self, size):
        """An address on the card, or None if the driver refuses."""
        return _sycl().card_allocate(self.queue_address, size)

    def free(self, address):
        _sycl().card_free(self.queue_address, address)

    def free_bytes(self):
        return _ask_stub("stub_free_bytes", self.bus)

    def launches(self):
        """Those that the stub has found in the driver's command buffers."""
        return _ask_stub("stub_launches", self.bus)


@cache
def all_cards():
    """The first call starts the driver, which reads its variables then."""
    return [Card(index) for index in range(_sycl().card_count())]


@cache
def _sycl():
    library = ctypes.CDLL(str(Path(os.environ["STUB_DRIVER"], "sycl_cards.so")))
    library.card_queue.restype = library.card_allocate.restype = c_void_p
    library.card_allocate.argtypes = [c_void_p, c_size_t]
    library.card_free.argtypes = [c_void_p, c_void_p]
    return library


def _ask_stub(name, bus):
    function = ctypes.CDLL(None)[name]
    function.restype = c_uint64
    return function(bus)
