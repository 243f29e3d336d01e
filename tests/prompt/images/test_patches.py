import json
import shutil

import numpy as np
import pytest

from tests.support.pictures import noise, reference_processor
from tests.support.tiny_configs import PATCH
from xrun import make_plan
from xrun.checkpoint import open_checkpoint
from xrun.errors import ModelError, UsageError
from xrun.prompt.images.patches import Patcher


def patcher_for(folder, max_pixels):
    layout = make_plan(folder, backend="torch").image_layout
    return Patcher(open_checkpoint(str(folder)), layout, max_pixels)


def cut(folder, page, max_pixels=2**22):
    patcher = patcher_for(folder, max_pixels)
    return patcher.patches(page, patcher.grid(page, "page"))


def with_settings(folder, tmp_path, **changes):
    copy = shutil.copytree(folder, tmp_path / "model")
    file = copy / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return copy


@pytest.mark.parametrize("name", ["hunyuan_vl", "qwen3_5_nested"])
def test_patches_are_those_of_transformers(tiny, name, tmp_path):
    folder = with_settings(tiny(name), tmp_path, resample=1)  # Which only Qwen heeds.
    for size in [(32, 32), (3, 3), (61, 20), (90, 301), (1, 7)]:
        wanted = reference_processor(folder)(images=[noise(*size)], return_tensors="np")
        patches = cut(folder, noise(*size))
        assert [1, *patches.grid] == wanted["image_grid_thw"][0].tolist()
        assert np.array_equal(patches.pixels, wanted["pixel_values"])


def test_the_limit_on_pixels_holds_for_any_shape(family):
    patcher = patcher_for(family, 300)
    for size in [(500, 500), (3, 4), (400, 2), (1, 200)]:
        height, width = patcher.grid(noise(*size), "page")
        assert 0 < height * width * PATCH**2 <= 300
    with pytest.raises(UsageError, match="page is 201 x 1"):
        patcher.grid(noise(201, 1), "page")


def test_a_checkpoint_without_the_processors_file(family, tmp_path):
    folder = with_settings(family, tmp_path)
    (folder / "preprocessor_config.json").unlink()
    assert np.array_equal(
        cut(folder, noise(99, 99), 4096).pixels, cut(family, noise(99, 99)).pixels
    )


@pytest.mark.parametrize("changes", [{"size": "big"}, {"image_mean": [1, 2]}, {"max_pixels": 0}])
def test_a_faulty_processors_file(tiny, tmp_path, changes):
    with pytest.raises(ModelError, match=r"preprocessor_config\.json"):
        cut(with_settings(tiny("hunyuan_vl"), tmp_path, **changes), noise(8, 8))


def test_the_key_follows_pixels_and_grid(family):
    white = noise(1, 1).point(lambda _: 255)
    pages = [
        noise(32, 32),
        noise(32, 32),
        noise(32, 32, 1),
        white.resize((16, 32)),
        white.resize((32, 16)),
    ]
    keys = [cut(family, page).key for page in pages]
    assert keys[0] == keys[1]
    assert len(set(keys)) == 4
    assert max(keys) < 2**62
