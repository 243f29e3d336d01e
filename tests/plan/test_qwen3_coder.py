"""Qwen3-Coder-30B-A3B at its real size, as sparse files."""

import json
import shutil
from itertools import product

import pytest

from tests.support.real_files import real_file
from tests.support.real_sizes import CODER, describe, size_of, write_sparse
from tests.support.tiny import write_tokenizer
from xrun.checkpoint import open_checkpoint
from xrun.errors import ModelError
from xrun.options import EngineOptions
from xrun.plan import make_plan

SHAPES = {
    "lm_head": [151936, 2048],
    "embed_tokens": [151936, 2048],
    "norm": [2048],
    "input_layernorm": [2048],
    "post_attention_layernorm": [2048],
    "q_proj": [4096, 2048],
    "k_proj": [512, 2048],
    "v_proj": [512, 2048],
    "o_proj": [2048, 4096],
    "q_norm": [128],
    "k_norm": [128],
    "gate": [128, 2048],
    "gate_proj": [768, 2048],
    "up_proj": [768, 2048],
    "down_proj": [2048, 768],
}


def published(folder):
    data, files = real_file("qwen3-coder-30b-a3b"), {}
    for name in ("config.json", "generation_config.json", "model.safetensors.index.json"):
        shutil.copyfile(data / name, folder / name)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    for name, file in index["weight_map"].items():
        files.setdefault(file, {})[name] = "BF16", SHAPES[name.split(".")[-2]]
    for file, tensors in files.items():
        write_sparse(folder / file, tensors)
    size = sum(size_of(*each) for tensors in files.values() for each in tensors.values())
    assert size == index["metadata"]["total_size"]


def derived(folder):
    """From transformers on the meta device, with the experts stored singly."""
    settings = {"model_type": "qwen3_moe", "max_position_embeddings": 262144, "dtype": "bfloat16"}
    config, fused = describe(settings | CODER)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: each for name, each in fused.items() if ".experts." not in name}
    for layer, expert, name in product(range(48), range(128), ["gate", "up", "down"]):
        module = f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj"
        tensors[f"{module}.weight"] = "BF16", SHAPES[f"{name}_proj"]
    write_sparse(folder / "model.safetensors", tensors)


@pytest.fixture(scope="module", params=[pytest.param(published, marks=pytest.mark.full), derived])
def model(request, tmp_path_factory):
    request.param(folder := tmp_path_factory.mktemp("coder"))
    write_tokenizer(folder)
    yield open_checkpoint(str(folder))
    shutil.rmtree(folder)


def plan_at_64k(checkpoint, **options):
    options = EngineOptions(model=checkpoint.name, max_model_len=65536, **options)
    return make_plan(options, checkpoint, card="b60")


@pytest.mark.parametrize("apart", [False, pytest.param(True, marks=pytest.mark.full)])
def test_it_fits_four_b60s_in_fp8_with_every_tensor(model, apart):
    """A plan is refused if any tensor is missing or left over."""
    assert len(model.tensors) == 18867
    plan = plan_at_64k(
        model, quantization="fp8", tensor_parallel_size=4, enable_expert_parallel=apart
    )
    assert (plan.max_model_len, plan.dtype, len(plan.devices)) == (65536, "bfloat16", 4)
    assert plan.memory.total <= plan.memory.available < 24 * 2**30
    assert plan.memory.kv_cache >= 65536 * 48 * 2 * 128 * 2  # One KV head on each card.
    experts, attention = 48 * 128 * 3 * 768 * 2048, 48 * 9216 * 2048
    table, routers = 151936 * 2048, 48 * 128 * 2048 * 2
    with_scales = 1 + 2 / 128
    weights = ((experts + attention + table) * with_scales + 2 * table) / 4 + routers
    assert plan.memory.weights == pytest.approx(weights, rel=0.01)
    read = (experts * 8 / 128 + attention + table) * with_scales / 4 + routers
    assert plan.bytes_per_token == pytest.approx(read, rel=0.02)


@pytest.mark.full
def test_one_b60_is_told_how_many_it_would_take(model):
    with pytest.raises(ModelError, match=r"needs 3\d\.\d+ GiB.*\n.*tensor_parallel_size 2"):
        plan_at_64k(model, quantization="fp8", n_cpu_moe=0)
    assert plan_at_64k(model, quantization="fp8").host_weights.layers > 0
