"""The large models as folders of sparse files, and the options that owners run them with."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from tests.real_sizes import (
    CODER,
    GEMMA_26B,
    GPT_OSS_20B,
    QWEN4_35B,
    QWEN_27B,
    QWEN_35B,
    describe,
    in_int4_with_head,
    write_release,
    write_sparse,
)
from tests.tiny_configs import HYBRID

_AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True}


class Model(NamedTuple):
    settings: dict[str, Any]
    packed: bool  # whether it is stored as AutoRound's INT4, and not quantized at load

    @property
    def quantization(self) -> str:
        return "auto" if self.packed or self.settings is GPT_OSS_20B else "int4"

    def write(self, folder: Path, **changes: Any) -> Path:
        if not self.packed:
            write_release(folder, self.settings | changes)
            return folder
        config, tensors = describe(self.settings | changes)
        config, tensors = config | {"quantization_config": _AUTO_ROUND}, in_int4_with_head(tensors)
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        write_sparse(folder / "model.safetensors", tensors)
        return folder


def write_dflash(folder: Path) -> Path:
    """A DFlash2 drafter for the 27B. Its sizes are assumed: five layers as wide as the target's."""
    import torch
    from dflash import DFlash2DraftModel
    from transformers import Qwen3Config

    widths = {x: QWEN_27B[x] for x in ("hidden_size", "intermediate_size", "vocab_size")}
    own = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
    config = Qwen3Config(
        **widths,
        num_hidden_layers=5,
        num_key_value_heads=8,
        num_target_layers=QWEN_27B["num_hidden_layers"],
        dflash_config=own | {"mask_token_id": 0},
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors = DFlash2DraftModel(config).state_dict()
    write_sparse(
        folder / "model.safetensors", {x: ("BF16", [*y.shape]) for x, y in tensors.items()}
    )
    return folder


MODELS = {
    "27B": Model(HYBRID | QWEN_27B, packed=True),
    "35B-A3B": Model(HYBRID | QWEN_35B, packed=False),
    "Coder": Model(
        CODER | {"model_type": "qwen3_moe", "max_position_embeddings": 262144}, packed=False
    ),
    "gpt-oss-20b": Model(GPT_OSS_20B, packed=False),
    "Gemma-4-26B": Model(GEMMA_26B, packed=False),
    "Qwen4-35B-A3B": Model(QWEN4_35B, packed=False),
}
