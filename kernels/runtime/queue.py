"""A SYCL queue, xrun's own or torch's, and the kernels that are loaded for it."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from xrun.errors import ResetError
from xrun.io.cache import KERNELS, cache_folder, fingerprint, lock, read, store
from xrun.kernels.op import Launch
from xrun.kernels.runtime.compiler import entry_path, spirv_images
from xrun.kernels.runtime.kernel import Kernel
from xrun.kernels.runtime.launcher import Handle, Launcher, LauncherError
from xrun.kernels.runtime.toolchain import Runtime
from xrun.progress import Progress, silent


class Queue:
    def __init__(
        self,
        runtime: Runtime,
        launcher: Launcher,
        device: torch.device,
        address: Callable[[], Handle],
    ) -> None:
        """`address` gives a `sycl::queue*`. It is asked each time, as torch may change streams."""
        self.runtime, self.launcher, self.device, self.address = runtime, launcher, device, address
        self.name, driver = launcher.describe(address())
        self.identity = (runtime.version, self.name, driver)
        # A CPU accepts any pointer. On a GPU a host pointer would take the process down.
        self.checks_pointers = device.type != "cpu" and not _maps_virtual_memory()
        self.stalled = False  # After a stall or a reset, a wait might never end.
        self.abandoned: list[object] = []
        self._loaded: dict[Kernel, Handle] = {}
        self._trusted: set[str] = set()

    def load(self, kernels: Iterable[Kernel], progress: Progress = silent) -> None:
        missing = [kernel for kernel in kernels if not self._load_native(kernel)]
        if not missing:
            return
        key = fingerprint(*sorted(kernel.name for kernel in missing))
        with progress("Compiling kernels", len(missing), "kernel") as advance, lock(key):
            missing = [kernel for kernel in missing if not self._load_native(kernel)]
            for kernel, image in spirv_images(self.runtime, missing).items():
                handle = self.launcher.load_spirv(self.address(), image, kernel.symbol)
                self._loaded[kernel] = handle
                if native := self.launcher.save_native(self.address(), handle):
                    store(entry_path(kernel, "native", self.identity), native)
                advance(1)

    def is_trusted(self, check: str) -> bool:
        """Whether the check of that name has passed on this device and driver."""
        return check in self._trusted or read(self._verdict_path(check)) is not None

    def trust(self, check: str, lasting: bool) -> None:
        self._trusted.add(check)
        if lasting:
            store(self._verdict_path(check), b"")

    def submit(self, launch: Launch, segment: Handle | None = None) -> None:
        kernel = launch.kernel
        if kernel not in self._loaded:
            self.load([kernel])
        self._call(
            self.launcher.launch,
            segment,
            self._loaded[kernel],
            (launch.groups, kernel.group_size),
            *launch.encode(self.device, self.pointer_to),
            self.checks_pointers and segment is not None,
        )

    def pointer_to(self, tensor: torch.Tensor) -> int:
        """The address at which a kernel finds the tensor."""
        return tensor.data_ptr()

    def new_segment(self, direct: bool) -> Handle:
        """A list of launches. It replays through SYCL, or `direct` through the CPU's OpenCL."""
        return self.launcher.new_segment(direct)

    def build_graph(self, segment: Handle) -> None:
        """From now on the segment replays as a graph, which takes memory on the device."""
        self._call(self.launcher.build_graph, segment)

    def replay(self, segment: Handle) -> None:
        self._call(self.launcher.replay, segment)

    def free_segment(self, segment: Handle) -> None:
        self.launcher.free_segment(segment)

    def wait(self) -> None:
        self._call(self.launcher.wait)

    def check_for_reset(self) -> None:
        """Raises ResetError. It does not wait for the device, so any thread may call it."""
        self._call(self.launcher.check_for_reset)

    def _call(self, function: Callable[..., None], *arguments: Any) -> None:
        try:
            function(self.address(), *arguments)
        except ResetError:
            self.stalled = True
            raise

    def _verdict_path(self, check: str) -> Path:
        return cache_folder() / KERNELS / f"check-{fingerprint(check, self.identity)}"

    def _load_native(self, kernel: Kernel) -> bool:
        if kernel not in self._loaded and (
            image := read(entry_path(kernel, "native", self.identity))
        ):
            with suppress(LauncherError):  # A cache may have come from another machine.
                self._loaded[kernel] = self.launcher.load_native(
                    self.address(), image, kernel.symbol
                )
        return kernel in self._loaded


def _maps_virtual_memory() -> bool:
    """Many Arc recipes ask torch for it, and SYCL may then not know a tensor for the device's."""
    settings = (os.environ.get(f"PYTORCH{x}_ALLOC_CONF", "") for x in ("", "_CUDA", "_XPU"))
    return any("expandable_segments:True" in each.replace(" ", "") for each in settings)
