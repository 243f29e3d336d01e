"""Buffers for a step's integer inputs and outputs, which are copied between host and device."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class StepBuffers:
    """Named int32 arrays at fixed addresses. The host uses numpy, which wakes no torch threads."""

    def __init__(self, device: torch.device, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._host = torch.zeros(sum(map(math.prod, shapes.values())), dtype=torch.int32)
        self._shared = device.type == "cpu"
        self._device = self._host if self._shared else torch.empty_like(self._host, device=device)
        self.nbytes = self._device.nbytes
        self.host: dict[str, NDArray[np.int32]] = {}
        self.device: dict[str, Tensor] = {}
        first = 0
        for name, shape in shapes.items():
            place = slice(first, first + math.prod(shape))
            first = place.stop
            self.host[name] = self._host[place].view(shape).numpy()
            self.device[name] = self._device[place].view(shape)

    def send(self) -> None:
        if not self._shared:
            self._device.copy_(self._host)

    def receive(self) -> None:
        if not self._shared:
            self._host.copy_(self._device)
