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
AT_SIZE = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"]
AT_SIZE += ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "TQ2_0"]
AT_SIZE += ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"]
WIDENED = ["TQ1_0"]


def random_blocks(name):
    """Any bytes make a block. Those with a huge scale or none are drawn again."""
    kind, generator = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (8 * ROWS * COLUMNS // weights, size), np.uint8)
    if name == "NVFP4":
        blocks[:, :4] &= 0x7F  # Its scales have no sign.
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(1)
    data = blocks[(peaks > 1e-20) & (peaks < 1e4)][: ROWS * COLUMNS // weights].reshape(ROWS, -1)
    return data, torch.from_numpy(gguf.dequantize(data, kind))


def loaded(name, data, order=(), **spec):
    info = TensorInfo(torch.uint8, (ROWS, COLUMNS), data.nbytes, name, order)
    checkpoint = SimpleNamespace(
        name="blocks",
        config={},
        adapter=None,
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
    # These three round a block's subscales up to whole bytes.
    allowed = 1.04 if name in ("Q3_K", "IQ3_S", "IQ1_M") else 1.03
    assert loaded(name, data).nbytes / 64 <= allowed * data.nbytes / ROWS


def test_blocks_that_a_permutation_splits_become_int8():
    data, expected = random_blocks("Q4_0")
    weight = loaded("Q4_0", data, tuple(range(47, -1, -1)))
    expected = expected.view(ROWS, 48, -1).flip(1).flatten(1)
    error = (weight.dequantize()[:ROWS] - expected).norm() / expected.norm()
    assert (weight.format.kind, error < 0.01) == ("int8", True)
