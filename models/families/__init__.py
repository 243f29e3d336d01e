"""From a checkpoint's `model_type` to its family's file."""

from importlib import import_module

from xrun.errors import ModelError
from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.drafters.dflash import DFlash, is_dflash
from xrun.quant.loader import Loader

FAMILIES = (
    "llama",
    "mistral",
    "mixtral",
    "smollm3",
    "granite",
    "granitemoe",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen4",
    "qwen4_moe",
    "qwen4_exp",
    "hunyuan_vl",
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "gpt_oss",
)


def build_model(loader: Loader) -> Decoder:
    checkpoint = loader.tensors.checkpoint
    if is_dflash(checkpoint.config):
        raise ModelError(
            f"{checkpoint.name} is a DFlash drafter, which cannot answer on its own.\n"
            "Give it as --draft, with the model that it was trained for as --model."
        )
    model_type = checkpoint.config.get("model_type")
    family = str(model_type).removesuffix("_text")  # A nested model's text part, saved alone.
    if family not in FAMILIES:
        found = f"is a {model_type!r} model" if model_type else "has no model_type in config.json"
        raise ModelError(
            f"{checkpoint.name} {found}, which xrun cannot run.\n"
            f"Choose a model of one of these types: {', '.join(FAMILIES)}."
        )
    config = Config(checkpoint, family)
    model: Decoder = import_module(f"xrun.models.families.{family}").build(config, loader)
    loader.ignore(r".*\.rotary_emb\.inv_freq")  # Old checkpoints saved it.
    loader.refuse_leftovers()
    return model


def build_drafter(loader: Loader) -> Decoder | DFlash:
    checkpoint = loader.tensors.checkpoint
    if not is_dflash(checkpoint.config):
        return build_model(loader)
    if (model_type := checkpoint.config.get("model_type")) != "qwen3":
        raise ModelError(
            f"{checkpoint.name} is a DFlash drafter made of {model_type!r} layers, which xrun "
            "cannot run.\nChoose one whose model_type is qwen3."
        )
    drafter = DFlash(Config(checkpoint, "qwen3"), loader)
    loader.ignore(r"(embed_tokens|lm_head)\.weight")  # copies of the target's
    loader.refuse_leftovers()
    return drafter
