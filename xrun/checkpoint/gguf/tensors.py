"""transformers' names for a GGUF file's tensors, and what undoes the converter's changes."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from xrun.checkpoint.gguf.config import HYBRIDS
from xrun.checkpoint.gguf.metadata import Metadata
from xrun.checkpoint.gguf.view import View
from xrun.checkpoint.safetensors_file import TensorInfo
from xrun.errors import ModelError

Named = Iterator[tuple[str, View]]

_MODEL = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "rope_freqs": "model.rotary_emb.divisors",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.*.gate_proj",
    "ffn_up_exps": "mlp.experts.*.up_proj",
    "ffn_down_exps": "mlp.experts.*.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_GEMMA = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_NO_MODULES = {
    "attn_sinks.weight": "self_attn.sinks",
    "layer_output_scale.weight": "layer_scalar",
}
# For NVFP4 the converter folds each expert's own scale into the second, which has the same effect.
_GEMMA4_SCALES = {
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
# xrun scales activations and the cache as it goes.
_UNUSED_SCALES = (".input_scale", ".k_scale", ".v_scale")
_RENAMED = {
    "gpt-oss": {"mlp.gate.": "mlp.router."},
    "gemma4": {"mlp.experts.": "experts."},
    "granitemoe": {"mlp.gate.": "block_sparse_moe.router.", "mlp.e": "block_sparse_moe.e"},
    "hunyuan_vl": {".q_norm.": ".query_layernorm.", ".k_norm.": ".key_layernorm."},
}
_DELTANET = {
    "attn_qkv.weight": "in_proj_qkv.weight",
    "attn_gate.weight": "in_proj_z.weight",
    "ssm_beta.weight": "in_proj_b.weight",
    "ssm_alpha.weight": "in_proj_a.weight",
    "ssm_conv1d.weight": "conv1d.weight",
    "ssm_a": "A_log",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm.weight": "norm.weight",
    "ssm_out.weight": "out_proj.weight",
}
_MTP = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_ROTATING_NEIGHBOURS = ("llama", "smollm3", "granite", "granitemoe")
_BLOCK = re.compile(r"blk\.(0|[1-9]\d{0,4})\.(.+)", re.ASCII)
_MOST_TENSORS = 400_000  # Qwen3-Next has 75,000, once each expert has its own.


class Views:
    def __init__(
        self, metadata: Metadata, config: Mapping[str, Any], stored: Mapping[str, TensorInfo]
    ) -> None:
        self._metadata, self._config, self._architecture = metadata, config, metadata.architecture
        self._layers = config["num_hidden_layers"]
        self._names = _LAYER | _GEMMA if self._architecture.startswith("gemma") else _LAYER
        self._no_modules = _NO_MODULES | (_GEMMA4_SCALES if self._architecture == "gemma4" else {})
        self.by_name: dict[str, View] = {}
        for whole in self._with_scales(stored):
            source, info = whole.source, whole.info
            # Layers read vectors and routers as floats, whatever a quantizer made of them.
            if len(info.shape) == 1 or (info.blocks and ".ffn_gate_inp" in source):
                whole = whole.floats()
            for name, view in self._translate(whole):
                for old, new in _RENAMED.get(self._architecture, {}).items():
                    name = name.replace(old, new)
                if name in self.by_name:
                    raise self._fault(f"has both {self.by_name[name].source} and {source}")
                self.by_name[name] = self._vector(name, view) if len(info.shape) == 1 else view
                if view.scale and view.info.blocks:
                    self.by_name[f"{name}_scale"] = view.scale
            if len(self.by_name) > _MOST_TENSORS:
                raise self._fault(f"has more than {_MOST_TENSORS:,} matrices")

    def _with_scales(self, stored: Mapping[str, TensorInfo]) -> Iterable[View]:
        """A matrix of NVFP4 has a `.scale` beside it, which stays if it is quantized again."""
        views = {x: View(x, y) for x, y in stored.items() if not x.endswith(_UNUSED_SCALES)}
        if scalar := next((view for view in views.values() if not view.info.shape), None):
            raise self._misshapen(scalar)
        for name in [x for x in views if x.endswith(".scale")]:
            if name.split(".", 2)[-1] in self._no_modules:
                continue
            scale, matrix = views.pop(name), views.get(f"{name.removesuffix('.scale')}.weight")
            # A table's rows may be read straight from the file, so it can have no scale.
            if not matrix or len(matrix.info.shape) < 2 or "token_embd" in name:
                raise self._unexplained(scale)
            if scale.info.shape != (matrix.info.shape[:-2] or (1,)):
                raise self._misshapen(scale)
            views[matrix.source] = matrix.scaled(scale)
        return views.values()

    def _translate(self, view: View) -> Named:
        if not (block := _BLOCK.fullmatch(view.source)):
            module, _, kind = view.source.rpartition(".")
            yield f"{self._look_up(_MODEL, module, view)}.{kind}", view
            return
        number, name = int(block[1]), block[2]
        extra, (module, _, kind) = number - self._layers, name.rpartition(".")
        if number >= self._metadata.size(".block_count"):
            raise self._unexplained(view)
        layer = f"model.layers.{number}" if extra < 0 else f"mtp.layers.{extra}"
        if extra >= 0 and module.startswith("nextn."):
            # The rest are copies of the model's embedding and head, or serve later MTP layers.
            if extra == 0 and module in _MTP:
                yield f"{_MTP[module]}.{kind}", view
        elif name in self._no_modules:
            yield f"{layer}.{self._no_modules[name]}", view
        elif (
            extra < 0 and self._is_recurrent(number) and not (module in _LAYER or "_exps" in module)
        ):
            for part, piece in self._unjoin_deltanet(name, view):
                own = self._look_up(_DELTANET, part, view)
                yield f"{layer}.linear_attn.{own}", self._deltanet(part, piece)
        else:
            for part, piece in self._unjoin(module, view):
                own = f"{layer}.{self._look_up(self._names, part, view)}.{kind}"
                if "*" in own:
                    yield from self._experts(own, piece, part if part != module else None)
                else:
                    yield own, self._unpermuted(part, piece)

    def _is_recurrent(self, number: int) -> bool:
        kinds = self._config.get("layer_types")
        return kinds is not None and kinds[number] == "linear_attention"

    def _unjoin(self, module: str, view: View) -> Named:
        """The converter has options that join q, k and v, and the experts' gate and up."""
        if module == "attn_qkv":
            size = self._config["head_dim"]
            q = self._config["num_attention_heads"] * size * (1 + (self._architecture in HYBRIDS))
            kv = self._config["num_key_value_heads"] * size
            yield from self._split(view, {"attn_q": q, "attn_k": kv, "attn_v": kv})
        elif module == "ffn_gate_up_exps":
            yield from (("ffn_gate_exps", view), ("ffn_up_exps", view))
        else:
            yield module, view

    def _experts(self, name: str, stack: View, half: str | None) -> Named:
        count = self._config.get("num_experts") or self._config.get("num_local_experts")
        shape = stack.info.shape
        if len(shape) != 3 - name.endswith("bias") or shape[0] != count or (half and shape[1] % 2):
            raise self._misshapen(stack)
        for expert in range(shape[0]):
            view = stack.item(expert)
            if half:
                view = view.rows(shape[1] // 2 * (half == "ffn_up_exps"), shape[1] // 2)
            yield name.replace("*", str(expert)), view

    def _unpermuted(self, module: str, view: View) -> View:
        """llama.cpp turns neighbouring channels, and transformers the two halves of a head."""
        if module not in ("attn_q", "attn_k") or self._architecture not in _ROTATING_NEIGHBOURS:
            return view
        heads = self._config["num_attention_heads" if module == "attn_q" else "num_key_value_heads"]
        pairs = self._config["head_dim"] // 2
        self._expect_rows(view, heads * pairs * 2)
        return view.swapped(heads, pairs, 2)

    def _deltanet_sizes(self) -> list[int]:
        names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        return [self._config[f"linear_{name}"] for name in names]

    def _unjoin_deltanet(self, name: str, view: View) -> Named:
        keys, heads, key_size, value_size = self._deltanet_sizes()
        each, qkv = heads // keys, 2 * keys * key_size + heads * value_size
        if name == "attn_qkv_gate.weight":
            sizes = {"attn_qkv.weight": qkv, "attn_gate.weight": heads * value_size}
            yield from self._split(view, sizes)
        elif name == "ssm_beta_alpha.weight":
            yield from self._split(view, {"ssm_beta.weight": heads, "ssm_alpha.weight": heads})
        elif name == "ssm_ba.weight":  # Qwen3-Next's two lie by key head.
            self._expect_rows(view, 2 * heads)
            yield "ssm_beta.weight", view.gathered(keys, each)
            yield "ssm_alpha.weight", view.gathered(keys, each, skip=each)
        elif name == "ssm_in.weight":
            self._expect_rows(view, qkv + heads * value_size)
            yield "attn_qkv.weight", view.gathered(keys, key_size, key_size, each * value_size)
            yield "attn_gate.weight", view.gathered(keys, each * value_size, skip=qkv // keys)
        else:
            yield name, view

    def _deltanet(self, name: str, view: View) -> View:
        keys, heads, key_size, value_size = self._deltanet_sizes()
        width, shape = heads * value_size, view.info.shape
        # Qwen3.5's value heads are tiled: the first of every key head, then the second, and so on.
        if self._architecture != "qwen3next" and heads > keys and name != "ssm_norm.weight":
            if name == "ssm_out.weight":
                if shape[1:] != (width,):
                    raise self._misshapen(view)
                return view.swapped_columns(heads // keys, keys)
            skip = 2 * keys * key_size if name in ("attn_qkv.weight", "ssm_conv1d.weight") else 0
            self._expect_rows(view, skip + width if skip or name == "attn_gate.weight" else heads)
            view = view.swapped(1, heads // keys, keys, skip)
        if name == "ssm_conv1d.weight":
            return view.floats().then(lambda x: x[:, None], (shape[0], 1, *shape[1:]))
        if name == "ssm_a":
            return view.then(lambda x: self._positive(-x, view, zero=True).log())
        return view

    def _vector(self, name: str, view: View) -> View:
        module, shape = view.source.rpartition(".")[0], view.info.shape
        if module.endswith("ffn_gate_inp_shexp"):
            return view.then(lambda x: x[None], (1, *shape))
        if module == "rope_freqs":
            return view.then(lambda x: self._positive(x, view))
        # These families' norms multiply by 1 + weight, and the converter has added the 1.
        is_norm = module.endswith("norm") and ".linear_attn." not in name
        shifted = is_norm and self._architecture in (*HYBRIDS, "gemma3")
        return view.then(lambda x: x - 1) if shifted else view

    def _positive(self, values: Tensor, view: View, zero: bool = False) -> Tensor:
        if not (values >= 0 if zero else values > 0).all():
            raise self._fault(f"is damaged: {view.source} holds an impossible value")
        return values

    def _split(self, view: View, sizes: Mapping[str, int]) -> Named:
        self._expect_rows(view, sum(sizes.values()))
        start = 0
        for name, size in sizes.items():
            yield name, view.rows(start, size)
            start += size

    def _expect_rows(self, view: View, count: int) -> None:
        if view.info.shape[0] != count:
            raise self._misshapen(view)

    def _look_up(self, names: Mapping[str, str], name: str, view: View) -> str:
        if name not in names:
            raise self._unexplained(view)
        return names[name]

    def _unexplained(self, view: View) -> ModelError:
        return self._fault(f"has a tensor that its metadata does not explain: {view.source}")

    def _misshapen(self, view: View) -> ModelError:
        shape = list(view.info.shape)
        return self._fault(f"has {view.source} in shape {shape}, which does not fit its metadata")

    def _fault(self, problem: str) -> ModelError:
        return ModelError(
            f"{self._metadata.name} {problem}.\n"
            "Download it again, or use a standard release of the model."
        )
