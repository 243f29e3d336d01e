"""The Python side of launcher.cpp."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_bool, c_char_p, c_size_t, c_uint64, c_void_p
from typing import Any

from xrun.errors import RunError, device_fault, first_line
from xrun.host import claim_process, is_forked, keeping_signal_handlers
from xrun.io.files import nameless_file
from xrun.kernels.runtime.toolchain import Runtime

Handle = int  # the address of a queue, a kernel or a segment

_Sink = ctypes.CFUNCTYPE(None, c_void_p, c_size_t)
_SIGNATURES: dict[str, list[Any]] = {
    "cpu_queue": [c_void_p],
    "describe": [c_void_p, _Sink],
    "compile": [c_void_p, c_char_p, _Sink],
    "load_spirv": [c_void_p, c_char_p, c_size_t, c_char_p, c_void_p],
    "load_native": [c_void_p, c_char_p, c_size_t, c_char_p, c_void_p],
    "save_native": [c_void_p, c_void_p, _Sink],
    "launch": [c_void_p, c_void_p, c_void_p, c_size_t, c_size_t, c_char_p, c_void_p, c_bool],
    "new_segment": [c_bool, c_void_p],
    "build_graph": [c_void_p, c_void_p],
    "replay": [c_void_p, c_void_p],
    "free_segment": [c_void_p],
    "wait": [c_void_p],
    "check_for_reset": [c_void_p],
}


class LauncherError(RunError):
    """The SYCL runtime refused a call. `detail` is its whole message."""

    def __init__(self, action: str, detail: str) -> None:
        super().__init__(
            f"The SYCL runtime failed ({action.replace('_', ' ')}): {first_line(detail)}\n"
            "Check the device's driver, or use --backend torch."
        )
        self.detail = detail


class Launcher:
    def __init__(self, runtime: Runtime) -> None:
        claim_process()
        runtime.expose_cpu_device()
        library = _load_library(runtime.launcher())
        self._functions = {name: library[f"xrun_{name}"] for name in _SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes, function.restype = _SIGNATURES[name], c_char_p

    def cpu_queue(self) -> Handle:
        with keeping_signal_handlers():
            return self._make("cpu_queue")

    def describe(self, queue: Handle) -> list[str]:
        """The device's name and its driver's version."""
        return [text.decode().strip() for text in self._gather("describe", queue)]

    def compile(self, queue: Handle, source: str) -> list[bytes]:
        return self._gather("compile", queue, source.encode())

    def load_spirv(self, queue: Handle, image: bytes, symbol: str) -> Handle:
        with keeping_signal_handlers():  # A GPU's driver loads its compiler now.
            return self._make("load_spirv", queue, image, len(image), symbol.encode())

    def load_native(self, queue: Handle, image: bytes, symbol: str) -> Handle:
        return self._make("load_native", queue, image, len(image), symbol.encode())

    def save_native(self, queue: Handle, kernel: Handle) -> bytes:
        return b"".join(self._gather("save_native", queue, kernel))

    def launch(
        self,
        queue: Handle,
        segment: Handle | None,
        kernel: Handle,
        size: tuple[int, int],
        kinds: bytes,
        values: Sequence[int],
        check_pointers: bool,
    ) -> None:
        """Submit a kernel, or add it to a segment. `size` is work-groups, and items in each."""
        array = (c_uint64 * len(values))(*values)
        self._call("launch", queue, segment, kernel, *size, kinds, array, check_pointers)

    def new_segment(self, direct: bool) -> Handle:
        return self._make("new_segment", direct)

    def build_graph(self, queue: Handle, segment: Handle) -> None:
        self._call("build_graph", queue, segment)

    def replay(self, queue: Handle, segment: Handle) -> None:
        self._call("replay", queue, segment)

    def free_segment(self, segment: Handle) -> None:
        if not is_forked():
            self._call("free_segment", segment)

    def wait(self, queue: Handle) -> None:
        if not is_forked():  # Finalizers call these two, and the work is the parent's.
            self._call("wait", queue)

    def check_for_reset(self, queue: Handle) -> None:
        self._call("check_for_reset", queue)

    def _call(self, name: str, *arguments: object) -> None:
        if message := self._functions[name](*arguments):
            error = LauncherError(name, message.decode(errors="replace"))
            raise device_fault(error) or error

    def _make(self, name: str, *arguments: object) -> Handle:
        handle = c_void_p()
        self._call(name, *arguments, byref(handle))
        return handle.value or 0

    def _gather(self, name: str, *arguments: object) -> list[bytes]:
        found: list[bytes] = []
        sink = _Sink(lambda start, size: found.append(ctypes.string_at(start, size)))
        self._call(name, *arguments, sink)
        return found


def _load_library(image: bytes) -> ctypes.CDLL:
    """Load from memory, which works when the cache is read-only or mounted noexec."""
    descriptor = nameless_file()
    with open(descriptor, "wb", closefd=False) as memory:
        memory.write(image)
    # The descriptor stays open: the loader would take a later file of that number for this one.
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
