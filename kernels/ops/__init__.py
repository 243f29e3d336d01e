"""Every op of a step. Each has a reference in plain torch, and lowers to kernels of sycl/."""

from xrun.kernels.ops.accept import Accept, Advance, MaskBlock
from xrun.kernels.ops.attention import PagedAttention
from xrun.kernels.ops.delta import Convolve, Delta
from xrun.kernels.ops.dflash import DynamicConvolve, SelectPath
from xrun.kernels.ops.embed import Embed
from xrun.kernels.ops.experts import Combine, Route
from xrun.kernels.ops.host_work import HostWork
from xrun.kernels.ops.indexer import PickTiles, PoolKeys
from xrun.kernels.ops.lagged import DilatedConvolve, RecentTokens, Remember
from xrun.kernels.ops.logprobs import TopLogits
from xrun.kernels.ops.lookup import HostLookup
from xrun.kernels.ops.matmul import Matmul
from xrun.kernels.ops.norm import Norm
from xrun.kernels.ops.paste import Paste
from xrun.kernels.ops.quantize import Quantize
from xrun.kernels.ops.reduce import AllReduce
from xrun.kernels.ops.rotary import Angles, Rotary
from xrun.kernels.ops.rows import Activate, Gather, Reorder, SoftCap
from xrun.kernels.ops.sample import Sample
from xrun.kernels.ops.streams import InjectValue, MixStreams, StreamNorm

__all__ = [
    "Accept",
    "Activate",
    "Advance",
    "AllReduce",
    "Angles",
    "Combine",
    "Convolve",
    "Delta",
    "DilatedConvolve",
    "DynamicConvolve",
    "Embed",
    "Gather",
    "HostLookup",
    "HostWork",
    "InjectValue",
    "MaskBlock",
    "Matmul",
    "MixStreams",
    "Norm",
    "PagedAttention",
    "Paste",
    "PickTiles",
    "PoolKeys",
    "Quantize",
    "RecentTokens",
    "Remember",
    "Reorder",
    "Rotary",
    "Route",
    "Sample",
    "SelectPath",
    "SoftCap",
    "StreamNorm",
    "TopLogits",
]
