"""Nothing goes to a card straight from a file's mapping. The meta device stands in for a card."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.drive import plan_for
from xrun.checkpoint import Checkpoint, open_checkpoint
from xrun.kernels.runtime.backend import TorchBackend
from xrun.kernels.runtime.memory import Workspace
from xrun.models.families import build_model
from xrun.progress import silent
from xrun.quant.loader import Loader
from xrun.quant.shard import Shard


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_only_a_card_gets_a_clone(tiny, monkeypatch, device):
    folder, read, mapped, uses = tiny("hunyuan_vl"), Checkpoint.read, {}, set()

    def read_and_keep(checkpoint, name):
        tensor = read(checkpoint, name)
        mapped[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sources = [x for x in args if isinstance(x, torch.Tensor) and x.is_cpu]
            if any(x.untyped_storage().data_ptr() in mapped for x in sources):
                uses.add((function.overloadpacket.__name__, result.device.type))
            return result

    policy, place = plan_for(folder, vision=True).policy, torch.device(device)
    loader = Loader(open_checkpoint(str(folder)), policy, place, Shard(0, 1))
    build_model(loader)
    monkeypatch.setattr(Checkpoint, "read", read_and_keep)
    with Watch():
        loader.fill(TorchBackend(Workspace(place)), silent)
    assert {target for _, target in uses} == {"cpu"}
    assert (("clone", "cpu") in uses) == (device == "meta")
