import pytest
import torch
from safetensors.torch import load_file

from xrun.checkpoint import TensorInfo, open_checkpoint
from xrun.errors import ModelError


def shards(folder):
    return sorted(folder.glob("model-*.safetensors"))


def assert_holds(checkpoint, *files):
    """The checkpoint has exactly the tensors that the safetensors library finds in the files."""
    expected = {name: tensor for file in files for name, tensor in load_file(file).items()}
    assert expected
    assert checkpoint.tensors.keys() == expected.keys()
    for name, tensor in expected.items():
        assert checkpoint.tensors[name] == TensorInfo(tensor.dtype, tensor.shape, tensor.nbytes)
        found = checkpoint.read(name)
        assert (found.dtype, found.shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(found.flatten().view(torch.uint8), tensor.flatten().view(torch.uint8))


def assert_refused(model, *phrases, revision=None):
    with pytest.raises(ModelError) as caught:
        open_checkpoint(str(model), revision).fetch_weights()
    message = str(caught.value)
    assert len(message.splitlines()) <= 2
    for phrase in phrases:
        assert phrase in message
