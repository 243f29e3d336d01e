"""A Llama or Granite MoE checkpoint as llama.cpp's files, written once and then cached."""

import ctypes
import hashlib
import json
import os
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoTokenizer

from benchmarks.llama_context import LlamaContext, LlamaModel, start_llama_cpp
from xrun.checkpoint import Checkpoint
from xrun.errors import ModelError, RunError
from xrun.models.families import open_model
from xrun.prompt.tokenizer import Tokenizer

CONVERTER_VERSION = 1  # part of the files' names; raise it when their contents change
ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}
TOLERANCE = 0.01  # float16 rounding gives about 0.001, and a wrong rotary layout over 0.1
_NEED_IMPORTANCE = ("IQ1", "IQ2", "IQ3_XXS")
_CALIBRATION, _CALIBRATION_TOKENS = Path(__file__).parents[1] / "README.md", 256


class GgufFiles:
    def __init__(self, model: str, cache: Path) -> None:
        start_llama_cpp()
        self._checkpoint = open_model(model)
        self._checkpoint.fetch_weights()
        key = hashlib.sha256(f"{CONVERTER_VERSION} {self._checkpoint.identity}".encode())
        self._folder = cache / f"{Path(model).name}-{key.hexdigest()[:12]}"
        self._folder.mkdir(parents=True, exist_ok=True)

    def path(self, gguf_type: str) -> Path:
        """The file of a type such as F16 or Q4_0, written if it is missing."""
        path = self._folder / f"{gguf_type}.gguf"
        if not path.exists():
            unfinished = path.with_suffix(f".{os.getpid()}.partial")
            try:
                if gguf_type == "F16":
                    write_f16(self._checkpoint, unfinished)
                else:
                    quantize(self.path("F16"), unfinished, gguf_type, self._checkpoint.folder)
                unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)
        return path

    def with_vocabulary(self, gguf_type: str) -> Path:
        """The same tensors in a file that can chat: with the tokenizer and the chat template."""
        path = self._folder / f"{gguf_type}.chat.gguf"
        if not path.exists():
            unfinished = path.with_suffix(f".{os.getpid()}.partial")
            try:
                add_vocabulary(self._checkpoint, self.path(gguf_type), unfinished)
                unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)
        return path

    def verify(self) -> None:
        """Checks, once for each version of llama.cpp, that it computes the same model."""
        record = self._folder / f"verified-{llama_cpp.__version__}"
        if record.exists():
            return
        error = logit_error(self._checkpoint.folder, self.path("F16"))
        if not error < TOLERANCE:
            raise RunError(
                f"The logits of {self.path('F16')} differ from transformers' by {error:.1%}. "
                "The converter does not suit this llama.cpp or this model."
            )
        record.write_text(f"relative error of the logits: {error:.2e}\n")


def write_f16(checkpoint: Checkpoint, path: Path) -> None:
    kind = checkpoint.config["model_type"]
    refusal = f"{checkpoint.name} is not a Llama or Granite MoE with plain rotary embeddings."
    if kind not in ARCHITECTURES:
        raise ModelError(refusal)
    config = CONFIG_MAPPING[kind].from_dict(checkpoint.config).to_dict()
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    if (rotary := config["rope_parameters"])["rope_type"] != "default":
        raise ModelError(refusal)
    writer = gguf.GGUFWriter(path, kind, use_temp_file=True)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(rotary["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")  # both engines are given token ids
    if kind == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])

    names = gguf.get_tensor_name_map(ARCHITECTURES[kind], config["num_hidden_layers"])
    for name, tensor in gguf_tensors(checkpoint, names, config["head_dim"]):
        # llama.cpp's own converter keeps routers in float32 too.
        is_half = tensor.ndim > 1 and "ffn_gate_inp" not in name
        writer.add_tensor(name, tensor.to(torch.float16 if is_half else torch.float32).numpy())
    finish(writer)


def add_vocabulary(checkpoint: Checkpoint, source: Path, target: Path) -> None:
    tokenizer = Tokenizer(checkpoint.folder, checkpoint.name).transformers
    layout = json.loads(tokenizer.backend_tokenizer.to_str())
    if (layout["model"]["type"], layout["decoder"]["type"]) != ("BPE", "ByteLevel"):
        raise ModelError(f"The tokenizer of {checkpoint.name} is not byte-level BPE.")
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "tokenizer.", "general.architecture")):
            writer.add_key_value(key, field.contents(), field.types[0])
    ids, added = range(checkpoint.config["vocab_size"]), tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")  # Only text prompts use the pre-tokenizer.
    writer.add_token_list([tokenizer.convert_ids_to_tokens(x) or f"[PAD{x}]" for x in ids])
    writer.add_token_types([gguf.TokenType["CONTROL" if x in added else "NORMAL"] for x in ids])
    writer.add_token_merges([" ".join(pair) for pair in layout["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    finish(writer)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_tensors(
    checkpoint: Checkpoint, names: gguf.TensorNameMap, head_dim: int
) -> Iterator[tuple[str, torch.Tensor]]:
    for name in checkpoint.tensors:
        tensor = checkpoint.read(name)
        if name.endswith(".input_linear.weight"):
            for side, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{side}_exps.weight", half.contiguous()
            continue
        gguf_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if gguf_name is None:
            raise ModelError(f"GGUF has no place for {name} of {checkpoint.name}.")
        if ".q_proj." in name or ".k_proj." in name:
            tensor = interleave_rotary_pairs(tensor, head_dim)
        yield gguf_name, tensor


def interleave_rotary_pairs(tensor: torch.Tensor, head_dim: int) -> torch.Tensor:
    """transformers rotates channel i with i + head_dim / 2; llama.cpp rotates neighbours."""
    return tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def input_importance(folder: Path) -> dict[str, np.ndarray]:
    """A Llama's importance matrix: each linear layer's mean squared input, by GGUF tensor name."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    found = {}

    def record(name: str, _: object, inputs: tuple[torch.Tensor]) -> None:
        found[f"{names.get_name(name)}.weight"] = inputs[0][0].square().mean(0).numpy()

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(partial(record, name))
    tokens = AutoTokenizer.from_pretrained(folder).encode(_CALIBRATION.read_text())
    with torch.inference_mode():
        model(torch.tensor([tokens[:_CALIBRATION_TOKENS]]))
    return found


def quantize(source: Path, target: Path, gguf_type: str, original: Path) -> None:
    """`original` is the model's folder, from which the smallest types get an importance matrix."""
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = gguf.LlamaFileType[f"MOSTLY_{gguf_type}"]
    if gguf_type.startswith(_NEED_IMPORTANCE):
        importance = input_importance(original)
        entries = [
            (name.encode(), np.ctypeslib.as_ctypes(values), len(values))
            for name, values in importance.items()
        ]
        # An empty entry ends the list.
        settings.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    paths = os.fsencode(source), os.fsencode(target)
    if llama_cpp.llama_model_quantize(*paths, ctypes.pointer(settings)):
        raise RunError(f"llama.cpp cannot write {target}. Free disk space, or change --cache.")


def logit_error(folder: Path, path: Path) -> float:
    """How far a GGUF file's logits lie from transformers', as a share of their norm."""
    model = LlamaModel(path)
    tokens = random.Random(0).choices(range(model.vocab_size), k=64)
    context = LlamaContext(model, length=len(tokens), sequences=1, threads=1, flash=False)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        expected = reference(torch.tensor([tokens])).logits[0].numpy()
    return float(np.linalg.norm(context.logits(tokens) - expected) / np.linalg.norm(expected))
