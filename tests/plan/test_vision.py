"""The plan for vision towers, and HunyuanOCR at its real size, as sparse files."""

import hashlib
import json
import math
import shutil
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import hunyuan_ocr
from tests.support.drive import plan_for
from tests.support.real_files import real_file
from tests.support.real_sizes import write_sparse
from tests.support.tiny import write_tokenizer
from xrun.checkpoint import open_checkpoint
from xrun.errors import ModelError, UsageError
from xrun.models.families import build_model
from xrun.options import EngineOptions
from xrun.plan import make_plan
from xrun.quant.loader import Loader
from xrun.quant.policy import Policy
from xrun.quant.shard import Shard


def read_data(name):
    return real_file(f"hunyuanocr/{name}").read_text()


def published():
    lines = map(str.split, read_data("tensors.derived.tsv").splitlines())
    shapes = {name: [int(size) for size in shape.split("x")] for name, _, shape in lines}
    assert shapes == hunyuan_ocr.tensor_shapes()
    return json.loads(read_data("config.reconstructed.json")), shapes


def derived():
    return hunyuan_ocr.CONFIG, hunyuan_ocr.tensor_shapes()


@pytest.fixture(scope="module", params=[published, derived])
def real(request, tmp_path_factory):
    (config, shapes), folder = request.param(), tmp_path_factory.mktemp("ocr")
    assert sum(map(math.prod, shapes.values())) == 996_208_112  # the published count
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    write_sparse(folder / "model.safetensors", {x: ("BF16", y) for x, y in shapes.items()})
    yield folder
    shutil.rmtree(folder)


def on_a_card(folder, **options):
    options = EngineOptions(model=str(folder), max_model_len=8192, max_num_seqs=1, **options)
    return make_plan(options, open_checkpoint(str(folder)), card="a770")


def sketch(folder, device="meta"):
    policy = Policy(dtype="bfloat16", vision=True, tower_dtype="bfloat16")
    loader = Loader(open_checkpoint(str(folder)), policy, torch.device(device), Shard())
    return build_model(loader), loader


def test_the_tower_is_counted_only_when_it_is_loaded(real):
    text, whole = on_a_card(real), on_a_card(real, vision=True, dtype="half")
    shapes = hunyuan_ocr.tensor_shapes()
    tower = sum(2 * math.prod(y) for x, y in shapes.items() if x.startswith("vit."))
    assert (text.takes_images, text.vision, whole.vision) == (True, False, True)
    assert (whole.image_token_id, whole.tower_dtype) == (120120, "float16")
    assert whole.memory.weights == pytest.approx(2 * 996_208_112, rel=0.002)
    assert whole.memory.weights - text.memory.weights == pytest.approx(tower, rel=0.002)
    assert 2**28 < whole.memory.workspace - text.memory.workspace < 1.25 * 2**30


def test_the_reference_prompt(real):
    reference = json.loads(read_data("prompt_and_positions_reference.json"))
    (model, loader), grid = sketch(real, "cpu"), tuple(reference["image_grid_thw"][1:])
    before, after = reference["prefix_input_ids"], reference["suffix_input_ids"]
    tokens = [*before, *[model.images.token_id] * model.images.tokens(grid), *after]
    assert tokens == reference["input_ids"]
    positions = model.images.positions(len(tokens), [(len(before), grid)])
    digest = hashlib.sha256(positions.T.astype(np.int64).tobytes()).hexdigest()
    assert digest == reference["sha256"]["position_ids"]
    make = next(make for make, tensor in loader._copying if tensor is model.ropes[0].frequencies)
    assert make()[:64].tolist() == pytest.approx(reference["rope_inv_freq_f32"], rel=1e-6)


class PeakMemory(TorchDispatchMode):
    """Of the storages that ops make. On the meta device, attention makes all its scores."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.live.update(x.untyped_storage() for x in tree_leaves(result))
            self.peak = max(self.peak, sum(each.nbytes() for each in self.live))
        return result


@pytest.mark.parametrize("real", [derived], indirect=True)
def test_the_largest_image_stays_within_the_plan(real):
    """All its scores at once would take 16 GiB."""
    tower = sketch(real)[0].tower
    del tower.layers[1:]
    with PeakMemory() as memory:
        tokens = tower(torch.empty(128 * 128, 768, device="meta"), (128, 128), lambda: None)
    assert tokens.shape == (64 * 65 + 2, 1024)
    assert 2**27 < memory.peak < tower.scratch_bytes(2048**2, 8192, 256) < 1.25 * 2**30


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_model_without_a_tower(tiny, family):
    plan = plan_for(tiny(family))
    assert (plan.takes_images, plan.image_token_id) == (False, None)
    with pytest.raises(UsageError, match="reads only text"):
        plan_for(tiny(family), vision=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_image_pixels": 63}, "64 or more"), ({"xdrope_layout": "x"}, "transformers, tencent")],
)
def test_bad_options(tiny, options, message):
    with pytest.raises(UsageError, match=message):
        plan_for(tiny("hunyuan_vl"), vision=True, **options)


@pytest.mark.parametrize(("suffix", "dtype"), [("qweight", "int32"), ("weight", "float8_e4m3fn")])
def test_a_quantized_tower_is_refused_only_for_images(tiny, tmp_path, suffix, dtype):
    folder, module = tmp_path / "m", "model.visual.blocks.0.attn.qkv"
    tensors = load_file(tiny("qwen3_5_nested") / "model.safetensors")
    tensors[f"{module}.{suffix}"] = tensors.pop(f"{module}.weight").to(getattr(torch, dtype))
    save_file(tensors, shutil.copytree(tiny("qwen3_5_nested"), folder) / "model.safetensors")
    assert not plan_for(folder).vision
    with pytest.raises(ModelError, match="quantized vision tower"):
        plan_for(folder, vision=True)
