"""A symmetric GPTQ module's zero is the middle code, whatever its qzeros hold."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.support import drive, exports
from tests.support.oracle import reference_logits
from tests.support.tiny import edit_config
from xrun.errors import ModelError

PROMPT = drive.prompt(12)
ODD = "model.layers.1.mlp.down_proj"
SEVENS, EIGHTS = 0x77777777, 0x88888888 - 2**32


@pytest.fixture(scope="module")
def export(tiny, tmp_path_factory):
    source = tiny("qwen3", dtype=torch.bfloat16, vocab_size=512)
    return exports.auto_round(source, tmp_path_factory.mktemp("sym"), format="auto_gptq", sym=True)


@pytest.fixture
def rewritten(export, tmp_path_factory):
    """A copy with other zero words. With `odd`, that module's differ from place to place."""

    def write(word, odd=False, **settings):
        folder = shutil.copytree(export.folder, tmp_path_factory.mktemp("zeros") / "model")
        tensors = exports.read_tensors(folder)
        for name in [name for name in tensors if name.endswith(".qzeros")]:
            assert (tensors[name] == SEVENS).all()
            tensors[name].fill_(0x76877867 if odd and name.startswith(ODD) else word)
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        config = exports.read_quantization(folder) | settings
        return edit_config(folder, quantization_config=config)

    return write


def logits(folder):
    return drive.logits(drive.start(folder, backend="torch"), PROMPT)


def test_zeros_of_7_and_of_8_give_the_same_logits(export, rewritten):
    found = logits(rewritten(EIGHTS))
    assert torch.equal(found, logits(export.folder))
    drive.assert_same_logits(found, reference_logits(export.reference, PROMPT))


def test_the_zeros_take_no_memory(export, rewritten):
    folders = export.folder, rewritten(SEVENS, sym=False)
    symmetric, asymmetric = (drive.plan_for(folder).memory.weights for folder in folders)
    assert symmetric < asymmetric


@pytest.mark.parametrize(
    "settings",
    [
        {"extra_config": {ODD: {"sym": False}}},
        {"extra_config": {r"1\.mlp\.down": {"sym": False}}},
        {"dynamic": {"-:.*gate$": {}, r"+:.*\.1\..*down": {"sym": False}, ".*": {"bits": 4}}},
        {"sym": False, "dynamic": {ODD: {"bits": 4}, "model": {"sym": True}}},
    ],
)
def test_a_module_has_its_own_symmetry(export, rewritten, settings):
    expected = logits(rewritten(SEVENS, odd=True, sym=False))
    assert not torch.allclose(expected, reference_logits(export.reference, PROMPT), atol=1e-2)
    drive.assert_same_logits(logits(rewritten(EIGHTS, odd=True, **settings)), expected)


def test_zeros_that_differ_are_never_dropped(rewritten):
    with pytest.raises(ModelError, match=f"differ in {ODD}"):
        logits(rewritten(SEVENS, odd=True))
