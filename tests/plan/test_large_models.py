"""Plans at the real sizes, on sparse files."""

import json
import subprocess
import sys

import pytest

from benchmarks.xe.models import MODELS
from tests.support.real_sizes import size_of, write_release
from xrun.errors import ModelError
from xrun.models.families import open_model
from xrun.options import EngineOptions
from xrun.plan import make_plan

GIB, FULL = 2**30, pytest.mark.full


def plan_on(card, folder, **options):
    plan = make_plan(EngineOptions(model=str(folder), **options), open_model(str(folder)), card)
    assert plan.memory.total <= plan.memory.available
    return plan


def stored_bytes(tensors):
    return sum(size_of(*each) for each in tensors.values())


def test_gpt_oss_20b_fits_a_b60_at_its_own_size(tmp_path):
    tensors = write_release(tmp_path, MODELS["gpt-oss-20b"].settings)
    assert (len(tensors), stored_bytes(tensors)) == (459, 13_761_264_768)  # as its index has them
    plan = plan_on("b60", tmp_path, head_dtype="stored")
    assert plan.memory.weights == pytest.approx(stored_bytes(tensors), rel=0.002)
    assert (plan.max_model_len, plan.window, plan.host_weights) == (131072, 128, None)


@FULL
@pytest.mark.parametrize(("card", "context"), [("b60", 131072), ("b70", 262144)])
def test_gemma_4_26b_fits_in_int4(tmp_path, card, context):
    tensors = write_release(tmp_path, MODELS["Gemma-4-26B"].settings)
    assert stored_bytes(tensors) == pytest.approx(2 * 25.2e9, rel=0.005)
    plan = plan_on(card, tmp_path, quantization="int4", max_model_len=context)
    assert (plan.max_model_len, plan.window, plan.host_weights) == (context, 1024, None)
    # With all 30 layers at full length, that context would take 220 KB a token.
    assert plan.memory.kv_cache < 220_000 * context / 3


@FULL
@pytest.mark.parametrize("name", ["Coder", "35B-A3B"])
def test_a_b580_takes_as_few_experts_off_as_it_must(tmp_path, name):
    write_release(tmp_path, MODELS[name].settings)
    plan = plan_on("b580", tmp_path, quantization="int4")
    host = plan.host_weights
    assert plan.max_model_len >= 32768
    assert host.cached_experts > 0
    assert plan.memory.weights + host.bytes + plan.disk_table_bytes > 15 * GIB
    fewer = {"n_cpu_moe": host.layers - 1, "max_model_len": 32768, "max_num_seqs": 1}
    with pytest.raises(ModelError, match="a higher n_cpu_moe"):
        plan_on("b580", tmp_path, quantization="int4", **fewer)


@FULL
def test_qwen4s_table_stays_on_disk(tmp_path):
    tensors = write_release(tmp_path, MODELS["Qwen4-35B-A3B"].settings)
    plan = plan_on("b70", tmp_path, dtype="bfloat16", n_cpu_moe=40, max_model_len=4096)
    assert plan.disk_table_bytes - 248320 * 2048 * 2 == pytest.approx(38 * GIB, rel=0.01)
    held = plan.memory.weights + plan.host_weights.bytes + plan.disk_table_bytes
    assert held == pytest.approx(stored_bytes(tensors), rel=0.002)


MEASURE = """
import json, sys, psutil
from tests.support import drive
engine = drive.start(sys.argv[1], max_model_len=1100, max_num_seqs=1, max_num_batched_tokens=64)
drive.answer(engine, drive.prompt(70), 2)
before = psutil.Process().memory_info().rss
drive.answer(engine, drive.prompt(1000), 2)
print(json.dumps([engine.plan.disk_table_bytes, psutil.Process().memory_info().rss - before]))
"""


@FULL
def test_a_thousand_tokens_leave_the_table_out_of_memory(tmp_path):
    """The table is of the real size, in a model that is otherwise small."""
    small = {"num_hidden_layers": 2, "layer_types": ["linear_attention"] * 2, "num_experts": 8}
    write_release(tmp_path, MODELS["Qwen4-35B-A3B"].settings | small | {"vocab_size": 1024})
    table, grown = json.loads(subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path]))
    print(f"{grown:,} bytes more")
    assert table > 38 * GIB
    assert grown < 200e6


def test_a_short_context_is_no_answer_where_weights_can_move(tmp_path):
    write_release(tmp_path, MODELS["gpt-oss-20b"].settings)
    assert 512 <= plan_on("a770", tmp_path, n_cpu_moe=0, head_dtype="stored").max_model_len < 8192
    plan = plan_on("a770", tmp_path, head_dtype="stored")
    assert plan.max_model_len >= 32768
    assert (plan.disk_table_bytes, plan.host_weights) == (201088 * 2880 * 2, None)


def test_the_default_context_is_the_longest_that_fits(tmp_path):
    folder, options = MODELS["27B"].write(tmp_path), {"max_num_seqs": 1, "mtp": 0}
    context = plan_on("b60", folder, **options).max_model_len
    assert plan_on("b60", folder, max_model_len=context, **options).max_model_len == context
    # A longer one fits only at some cost in speed.
    assert plan_on("b60", folder, max_model_len=context + 1024, **options).disk_embedding
    with pytest.raises(ModelError, match="needs"):
        plan_on("b60", folder, max_model_len=2 * context, **options)


def test_the_27bs_smallest_good_file_fits_a_b580(tmp_path):
    folder = MODELS["27B-Q2_K_XL"].write(tmp_path)
    size = (folder / "model.gguf").stat().st_size
    assert size == pytest.approx(9.9e9, rel=0.01)
    assert plan_on("b70", folder).memory.weights == pytest.approx(size, rel=0.02)
    plan = plan_on("b580", folder, max_model_len=16384, kv_cache_dtype="int4")
    assert (plan.disk_embedding, plan.max_num_batched_tokens) == (True, 512)
    assert plan_on("b580", folder).max_model_len > 8000
