from safetensors.torch import load_file, save_file

from tests.support.drive import logits, prompt, start


def test_float64_weights_are_quantized_as_float32_ones_are(tiny, tmp_path):
    folder = tiny("qwen3")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    tensors = load_file(folder / "model.safetensors")
    save_file({name: x.double() for name, x in tensors.items()}, tmp_path / "model.safetensors")
    wide, usual = (logits(start(x, quantization="int8"), prompt(9)) for x in (tmp_path, folder))
    assert wide.equal(usual)
