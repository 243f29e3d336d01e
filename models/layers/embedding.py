"""The table of tokens' embeddings: on the device, or left in its file."""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.layouts.operand import round_up
from xrun.kernels.op import Op
from xrun.models.config import Config
from xrun.models.layers.basic import Linear
from xrun.quant.loader import Loader
from xrun.quant.part import LinearSpec


class Embedding:
    """Each rank gives its own tokens' rows, and zeros for the others."""

    def __init__(
        self, config: Config, loader: Loader, spec: LinearSpec, tied: Linear | None
    ) -> None:
        self.width, self._own, self._disk = round_up(config.hidden), spec.row_ranges[0], None
        if loader.policy.disk_embedding and not tied and loader.can_stay_on_disk(spec.name):
            self._disk = loader.on_disk([f"{spec.name}.weight"], spec.rows, spec.columns)
            return
        (matrix,) = (tied or Linear(loader, spec)).matrices
        if matrix.order is not None:
            raise config.unsupported("an embedding in activation order or in odd groups")
        self._table = matrix.weight

    def op(self, tokens: Tensor, gain: float, out: Tensor) -> Op:
        if self._disk:
            return ops.HostLookup(read=partial(self._read, gain), keys=tokens, out=out)
        first = self._own.start
        return ops.Embed(table=self._table, tokens=tokens, out=out, first_token=first, gain=gain)

    def _read(self, gain: float, tokens: NDArray[np.int32]) -> NDArray[np.float32]:
        assert self._disk
        rows, out = self._disk.read(tokens), np.zeros((len(tokens), self.width), np.float32)
        held = (self._own.start <= tokens) & (tokens < self._own.stop)
        out[held, : rows.shape[1]] = rows[held] * gain
        return out
