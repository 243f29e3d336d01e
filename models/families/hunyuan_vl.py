"""HunyuanOCR: q and k are normed after rotary, whose channels are shared out among four axes."""

import re

from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.layers.attention import Attention, AttentionSpec
from xrun.models.layers.basic import MLP
from xrun.models.layers.rope import Rope
from xrun.models.vision.hunyuan_vl import NAMES, HunyuanTower, find_tower, image_layout
from xrun.quant.loader import Loader


def build(config: Config, loader: Loader) -> Decoder:
    bias = config.get("attention_bias", False)
    _stretch_base(config)
    sections = config.get("rope_parameters").get("mrope_section") or []
    tower = find_tower(loader) if config.has_tower and len(sections) >= 3 else None
    sees = tower and loader.policy.vision
    spec = AttentionSpec(
        rope=Rope(config, loader, axis_of=_axes(sections, loader) if sees else ()),
        qkv_bias=bias,
        out_bias=bias,
        qk_norms=("query_layernorm", "key_layernorm"),  # whatever the config says
        norm_after=True,
    )

    def parts(number: int, name: str) -> tuple[Attention, MLP]:
        attention = Attention(config, loader, f"{name}.self_attn", spec)
        return attention, MLP(config, loader, f"{name}.mlp")

    name = loader.pick("", "model.norm", "model.language_model.norm").removesuffix(".norm")
    model = Decoder(config, loader, parts, name=name)
    model.images = image_layout(config, len(sections)) if tower else None
    if tower and model.images and loader.loads_tower:
        model.tower = HunyuanTower(config, loader, model.images, tower)
    else:
        loader.ignore(rf"({'|'.join(map(re.escape, NAMES))})\..*")
    return model


def _stretch_base(config: Config) -> None:
    """Configs call it dynamic, but with an alpha it is plain rotary on a larger base."""
    parameters, size = config.get("rope_parameters"), config.head_size
    if parameters.get("rope_type") == "dynamic" and (alpha := parameters.get("alpha")):
        try:
            parameters["rope_theta"] *= float(alpha ** (size / (size - 2)))
        except (ArithmeticError, TypeError) as error:
            raise config.invalid(f"its rotary alpha is {alpha!r}") from error
        parameters["rope_type"] = "default"


def _axes(sections: list[int], loader: Loader) -> list[int]:
    """Tencent's code deals out each half of a head, and transformers the head as a whole."""
    half = [axis for axis, size in enumerate(sections) for _ in range(size)]
    return half * 2 if loader.policy.xdrope_layout == "tencent" else sorted(half * 2)
