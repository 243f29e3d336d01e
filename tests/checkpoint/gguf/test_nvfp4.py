"""A matrix with a `.scale` beside it gives the weights that NVIDIA's definition of NVFP4 gives."""

import zlib

import gguf
import numpy as np
import pytest
import torch

from tests.checkpoint.gguf.writer import Type, write_gguf
from tests.support.drive import assert_same_logits, logits, plan_for, prompt, start
from xrun.errors import ModelError

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def random_nvfp4(name, like):
    """Blocks, a scale for each matrix, and the weights before it: E2M1 × an E4M3 for each 16."""
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    codes = generator.integers(0, 16, (like.size // 64, 4, 16), np.uint8)
    bytes = generator.integers(0x68, 0x7F, (len(codes), 4), np.uint8)
    factors = torch.from_numpy(bytes).view(torch.float8_e4m3fn).float().numpy()
    weights = (E2M1[codes] * factors[..., None]).reshape(like.shape)
    scale = generator.uniform(0.5, 1.5, like.shape[:-2] or 1) * like.std() / weights.std()
    scale = scale.astype(np.float32)
    nibbles = (codes[..., :8] | codes[..., 8:] << 4).reshape(len(codes), -1)
    blocks = np.concatenate([bytes, nibbles], 1).reshape(*like.shape[:-1], -1)
    return blocks, scale, weights.astype(np.float32)


def rewritten(source, path, tensors):
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), field.types[0])
    for name, data in tensors.items():
        writer.add_tensor(name, data, raw_dtype=Type.NVFP4 if data.dtype == np.uint8 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def pair(folder, tmp_path, as_floats=False):
    """A file as the converter writes it, and one of the weights that it stands for."""
    source = write_gguf(folder, tmp_path / "source.gguf")
    plain = {each.name: np.array(each.data) for each in gguf.GGUFReader(source).tensors}
    scaled = dict(plain)
    for name, like in list(plain.items()):
        is_matrix = name.endswith(".weight") and like.ndim > 1 and like.shape[-1] % 64 == 0
        if not is_matrix or "token_embd" in name or "ffn_gate_inp" in name:
            continue
        blocks, scale, weights = random_nvfp4(name, like)
        module = name.removesuffix(".weight")
        plain[name] = weights * scale.reshape(*like.shape[:-2], 1, 1)
        scaled[name] = weights if as_floats else blocks
        # Gemma 4's converter folds the router's scale for each expert into this one.
        scaled[f"{module}.scale"] = scale * scaled.get(f"{module}.scale", 1)
        scaled[f"{module}.input_scale"] = 7 * scale
    scaled["blk.0.attn_k.k_scale"] = np.array([3], np.float32)
    return [rewritten(source, tmp_path / x, y) for x, y in (("a.gguf", scaled), ("b.gguf", plain))]


@pytest.mark.parametrize("as_floats", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "gpt_oss", "gemma4_moe"])
def test_each_matrix_and_expert_has_its_scale(tiny, tmp_path, family, as_floats):
    scaled, plain = (start(x, backend="torch") for x in pair(tiny(family), tmp_path, as_floats))
    assert_same_logits(logits(scaled, prompt(8)), logits(plain, prompt(8)))
    kinds = {format.split()[0] for format in scaled.plan.weight_formats.values()}
    assert kinds == ({"float32"} if as_floats else {"float32", "e2m1"})


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("blk.0.ffn_up.scale", 2, "ffn_up.scale in shape"),
        ("blk.0.attn_norm.scale", 1, "does not explain: blk.0.attn_norm.scale"),
        ("token_embd.scale", 1, "does not explain: token_embd.scale"),
    ],
)
def test_a_scale_that_fits_no_matrix_is_refused(tiny, tmp_path, name, size, cause):
    source = write_gguf(tiny("llama"), tmp_path / "source.gguf")
    tensors = {each.name: np.array(each.data) for each in gguf.GGUFReader(source).tensors}
    with pytest.raises(ModelError, match=cause):
        plan_for(
            rewritten(source, tmp_path / "a.gguf", tensors | {name: np.ones(size, np.float32)})
        )
