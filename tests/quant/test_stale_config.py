"""A config that still names a format does not keep plain floats from running."""

import shutil

import pytest

from tests.support.drive import assert_gives_reference, plan_for, start
from tests.support.tiny import edit_config
from xrun.errors import ModelError


def with_config(tiny, tmp_path, settings):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    edit_config(folder, quantization_config=settings)
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        {"quant_method": "awq", "version": "gemv", "bits": 4},
    ],
)
def test_floats_run_whatever_the_config_says(tiny, tmp_path, settings):
    folder = with_config(tiny, tmp_path, settings)
    assert_gives_reference(start(folder, backend="torch"), tiny("llama"))
    assert plan_for(folder, quantization="int8").weight_formats == (
        plan_for(tiny("llama"), quantization="int8").weight_formats
    )


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitnet"}, "bitnet"),
        ({"quant_method": "compressed-tensors", "transform_config": {"groups": {}}}, "rotated"),
    ],
)
def test_floats_that_need_more_at_run_time_are_refused(tiny, tmp_path, settings, name):
    with pytest.raises(ModelError, match=f"holds {name} weights"):
        plan_for(with_config(tiny, tmp_path, settings))
