"""The large models as folders of sparse files, and the options that owners run them with."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from tests.real_sizes import CODER, QWEN_27B, QWEN_35B, describe, in_int4_with_head, write_sparse
from tests.tiny import HYBRID

_AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True}


class Model(NamedTuple):
    settings: dict[str, Any]
    packed: bool  # whether it is stored as AutoRound's INT4, and not quantized at load

    @property
    def quantization(self) -> str:
        return "auto" if self.packed else "int4"

    def write(self, folder: Path, **changes: Any) -> Path:
        config, tensors = describe(self.settings | changes)
        if self.packed:
            config, tensors = (
                config | {"quantization_config": _AUTO_ROUND},
                in_int4_with_head(tensors),
            )
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        write_sparse(folder / "model.safetensors", tensors)
        return folder


MODELS = {
    "27B": Model(HYBRID | QWEN_27B, packed=True),
    "35B-A3B": Model(HYBRID | QWEN_35B, packed=False),
    "Coder": Model(CODER | {"model_type": "qwen3_moe"}, packed=False),
}
