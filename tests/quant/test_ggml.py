"""Each of GGUF's types gives the weights that the gguf package gives."""

from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

from xrun.checkpoint import TensorInfo
from xrun.kernels.runtime.backend import TorchBackend
from xrun.kernels.runtime.memory import Workspace
from xrun.progress import silent
from xrun.quant.loader import Loader
from xrun.quant.part import LinearSpec
from xrun.quant.policy import Policy
from xrun.quant.shard import Shard

CPU = torch.device("cpu")
ROWS, COLUMNS = 40, 768
AT_SIZE = [
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
]
WIDENED = [
    "Q2_K",
    "Q3_K",
    "IQ3_S",
    "IQ3_XXS",
    "IQ2_S",
    "IQ2_XS",
    "IQ2_XXS",
    "IQ1_S",
    "TQ1_0",
    "TQ2_0",
]


def random_blocks(name):
    """Any bytes make a block. Those with a huge scale or none are drawn again."""
    kind, generator = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (8 * ROWS * COLUMNS // weights, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(1)
    data = blocks[(peaks > 1e-20) & (peaks < 1e4)][: ROWS * COLUMNS // weights].reshape(ROWS, -1)
    return data, torch.from_numpy(gguf.dequantize(data, kind))


def loaded(name, data, order=(), **spec):
    info = TensorInfo(torch.uint8, (ROWS, COLUMNS), data.nbytes, name, order)
    checkpoint = SimpleNamespace(
        name="blocks",
        config={},
        tensors={"a.weight": info},
        identity=name,
        read=lambda name: torch.from_numpy(data),
        read_json=lambda file: {},
        refuse_changes=lambda: None,
    )
    loader = Loader(checkpoint, Policy(dtype="float32"), CPU, Shard(0, 1))
    (matrix,) = loader.stack(LinearSpec("a", ROWS, COLUMNS, **spec))
    loader.fill(TorchBackend(Workspace(CPU)), silent)
    return matrix.weight


@pytest.mark.parametrize("name", AT_SIZE + WIDENED)
def test_weights_are_exact_whole_split_and_reordered(name):
    data, expected = random_blocks(name)
    assert torch.equal(loaded(name, data).dequantize()[:ROWS], expected)
    own = loaded(name, data, own_rows=(range(3, 35),), own_columns=range(160, 608))
    assert torch.equal(own.dequantize(), expected[3:35, 160:608])
    order = (4, 0, 5, 2, 1, 3)
    reordered = expected.view(ROWS, 6, -1)[:, order].flatten(1)
    assert torch.equal(loaded(name, data, order).dequantize()[:ROWS], reordered)


@pytest.mark.parametrize("name", AT_SIZE)
def test_weights_keep_their_size(name):
    data, _ = random_blocks(name)
    assert loaded(name, data).nbytes / 64 <= 1.03 * data.nbytes / ROWS


@pytest.mark.parametrize(("name", "order"), [("IQ1_M", ()), ("Q4_0", tuple(range(47, -1, -1)))])
def test_what_cannot_be_exact_becomes_int8(name, order):
    data, expected = random_blocks(name)
    weight = loaded(name, data, order)
    expected = expected.view(ROWS, len(order) or 1, -1).flip(1).flatten(1)
    error = (weight.dequantize()[:ROWS] - expected).norm() / expected.norm()
    assert (weight.format.kind, error < 0.01) == ("int8", True)
