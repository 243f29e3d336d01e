"""The registry of families, and the config that each makes of a GGUF file's metadata."""

import subprocess
import sys

import pytest

from tests.checkpoint.gguf.writer import write_gguf
from xrun.checkpoint import open_checkpoint
from xrun.checkpoint.gguf.mapping import GgufMapping
from xrun.models import families
from xrun.models.families import open_model, qwen2

COMMON = """model_type num_hidden_layers hidden_size vocab_size max_position_embeddings
num_attention_heads num_key_value_heads head_dim rms_norm_eps rope_parameters tie_word_embeddings
attention_bias mlp_bias bos_token_id eos_token_id pad_token_id"""
EXPERTS = "intermediate_size num_experts_per_tok num_local_experts"
WINDOWS = "sliding_window layer_types"
# As the files of earlier releases' batch jobs were digested.
KEYS = {
    "llama": "intermediate_size sliding_window",
    "mixtral": f"{EXPERTS} sliding_window",
    "smollm3": "intermediate_size no_rope_layers",
    "granitemoe": f"""{EXPERTS} embedding_multiplier residual_multiplier attention_multiplier
        logits_scaling""",
    "hunyuan_vl": "intermediate_size",
    "gpt_oss": f"{EXPERTS} {WINDOWS}",
    "gemma3": f"intermediate_size {WINDOWS} final_logit_softcapping query_pre_attn_scalar",
    "gemma4_moe": f"""intermediate_size num_experts moe_intermediate_size enable_moe_block
        top_k_experts {WINDOWS} final_logit_softcapping per_layer_config attention_k_eq_v
        num_kv_shared_layers use_double_wide_mlp hidden_size_per_layer_input
        vocab_size_per_layer_input""",
    "qwen3_5_moe": """num_experts_per_tok shared_expert_intermediate_size num_experts
        moe_intermediate_size mlp_only_layers norm_topk_prob layer_types linear_conv_kernel_dim
        linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim""",
}


@pytest.mark.parametrize("family", KEYS)
def test_the_keys_and_their_order_stay_since_batch_output_digests_them(tiny, tmp_path, family):
    config = open_model(str(write_gguf(tiny(family), tmp_path / "model.gguf"))).config
    assert list(config) == f"{COMMON} {KEYS[family]}".split()


def test_a_new_architecture_needs_only_a_class_and_a_line(tiny, tmp_path, monkeypatch):
    class NovelGguf(GgufMapping):
        layer_modules = GgufMapping.layer_modules | {"novel_up": "mlp.up_proj"}

    class NovelDecoder(qwen2.Qwen2Decoder):
        gguf = NovelGguf

    monkeypatch.setattr(qwen2, "NovelDecoder", NovelDecoder, raising=False)
    monkeypatch.setitem(families.FAMILIES, "qwen2", ("qwen2:NovelDecoder", "qwen2"))
    path = write_gguf(
        tiny("qwen2"), tmp_path / "model.gguf", rename=lambda x: x.replace("ffn_up", "novel_up")
    )
    name = "model.layers.1.mlp.up_proj.weight"
    assert open_model(str(path)).read(name).equal(open_checkpoint(str(tiny("qwen2"))).read(name))


@pytest.mark.full
def test_only_the_family_in_use_is_imported(tiny, tmp_path):
    code = (
        "import sys; from xrun.models.families import open_model; open_model(sys.argv[1]);"
        "print(*(x for x in sys.modules if x.startswith('xrun.models.families.')))"
    )
    path = write_gguf(tiny("qwen2"), tmp_path / "model.gguf")
    printed = subprocess.check_output([sys.executable, "-c", code, path], text=True)
    assert printed.split() == ["xrun.models.families.qwen2"]
