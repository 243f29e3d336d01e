"""torch.xpu over a mock driver. The query's child imports this file too, in place of torch."""

import os
from types import SimpleNamespace

CALLS = ("device_count", "init", "is_initialized", "get_device_properties")
CALLS += ("memory_reserved", "mem_get_info")


class MockXpu:
    """It reads the variables once, as a driver does. `unlisted` GPUs count only for the driver."""

    def __init__(self, gpus):
        self.gpus, self.listed, self.initialized = gpus, None, False

    def _masked(self):
        mask = os.environ.get("ZE_AFFINITY_MASK", "").replace(" ", "")
        return [gpu for n, gpu in enumerate(self.gpus) if not mask or str(n) in mask.split(",")]

    def start_driver(self):
        if self.listed is None:
            selector = os.environ.get("ONEAPI_DEVICE_SELECTOR", "level_zero:gpu").split(";")[0]
            backend, _, numbers = selector.partition(":")
            self.listed = [
                gpu
                for n, gpu in enumerate(self._masked() if backend == "level_zero" else [])
                if (numbers == "gpu" or str(n) in numbers.split(",")) and not gpu.get("unlisted")
            ]

    def init(self):
        self.start_driver()
        if not self.listed:
            raise RuntimeError("No XPU devices are available.")
        self.initialized = True

    def is_initialized(self):
        return self.initialized

    def device_count(self):
        """Sysman counts until torch has started, and knows of no selector."""
        return len(self.listed if self.initialized else self._masked())

    def get_device_properties(self, index):
        self.init()
        return SimpleNamespace(**{"total_memory": 24 << 30} | self.listed[index])

    def memory_reserved(self, index):
        return self.listed[index].get("reserved", 0)

    def mem_get_info(self, index):
        if self.listed[index].get("is_integrated_gpu"):
            raise RuntimeError("The device doesn't support querying the available free memory")
        return self.listed[index].get("free", 20 << 30), 24 << 30

    def install(self, module, monkeypatch):
        for name in CALLS:
            monkeypatch.setattr(module, name, getattr(self, name))
        return self
