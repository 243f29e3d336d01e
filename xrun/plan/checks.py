"""Refuses options that ask for what the checkpoint does not hold."""

from collections import Counter

from xrun.checkpoint import Checkpoint
from xrun.errors import ModelError, UsageError
from xrun.models.decoder import Decoder
from xrun.options import DEFAULT_IMAGE_PIXELS, EngineOptions
from xrun.quant.loader import Loader
from xrun.quant.policy import AT_LOAD


def stored_method(loader: Loader) -> str | None:
    """How a model that was built with nothing quantized at load is quantized on disk."""
    packings = sorted(loader.packings - {"none"})
    if not packings:
        return None
    return loader.settings.method if loader.settings.method == "auto_round" else packings[0]


def check_ranks(loader: Loader, ranks: int) -> None:
    if ranks > (most := loader.shard.most_ranks):
        counts = ", ".join(map(str, range(1, most + 1)))
        raise ModelError(
            f"{loader.tensors.checkpoint.name} cannot be split over {ranks} ranks: a layer has "
            f"only {most} heads, experts or blocks.\nThese values of -tp work: {counts}."
        )


def check_quantization(requested: str, loader: Loader) -> None:
    """Refuse a `--quantization` that does not describe a quantized checkpoint."""
    name, method = loader.tensors.checkpoint.name, stored_method(loader)
    if method is None:
        if requested not in ("auto", *AT_LOAD):
            raise ModelError(
                f"--quantization {requested} names a kind of checkpoint, and {name} is not "
                "quantized.\nUse --quantization int4, int8 or fp8, or make one with "
                "`xrun quantize`."
            )
        return
    kinds = Counter(format.kind for format in loader.formats.values() if format.group)
    usual = kinds.most_common(1)[0][0]
    # A GGUF file mixes types, so no one word describes it.
    described = () if method == "gguf" else (usual,)
    if requested not in ("auto", method, loader.settings.method, *described, *loader.packings):
        raise ModelError(
            f"{name} is already quantized ({method}, {usual}), so --quantization {requested} "
            "cannot apply.\nLeave the option out, or use the unquantized model."
        )


def check_vision(
    options: EngineOptions, model: Decoder, checkpoint: Checkpoint, notes: list[str]
) -> None:
    if options.xdrope_layout != EngineOptions.xdrope_layout and model.config.family != "hunyuan_vl":
        notes.append("--xdrope-layout has an effect only on HunyuanOCR.")
    if not options.vision:
        return
    if model.images is None:
        raise UsageError(f"{checkpoint.name} reads only text: {checkpoint.no_vision}")
    least = (model.images.patch * model.images.merge) ** 2
    if (options.max_image_pixels or DEFAULT_IMAGE_PIXELS) < least:
        raise UsageError(f"--max-image-pixels must be {least:,} or more, which is one token.")
