"""The child process that runs auto-round. Its working folder holds `job.json` and `source`."""

import gc
import json
from pathlib import Path
from typing import Any

ERROR_MARK = "xrun worker error: "  # starts the line of output that tells the parent what failed


def main() -> None:
    import torch
    from auto_round import AutoRound

    gc.freeze()  # auto-round collects after every layer, and need not walk the imports each time.
    job = json.loads(Path("job.json").read_text())
    samples = [torch.tensor([tokens]) for tokens in job.pop("samples")]
    source = str(Path("source").absolute())
    model = _load_with_tower(source) if job.pop("load_with_tower") else {"model": source}
    # auto-round takes a list of batches as they are, and fetches a data set if it is given none.
    rounder = AutoRound(
        **model,
        dataset=samples,
        trust_remote_code=False,
        enable_torch_compile=False,
        **job,
    )
    if samples:
        rounder.model.register_forward_pre_hook(_without_mask, with_kwargs=True)
    _, folders = rounder.quantize_and_save("export", format="auto_round")
    # auto-round saves into a subfolder of "export", whose name it chooses.
    Path(folders if isinstance(folders, str) else folders[0]).rename("result")


def _without_mask(
    model: object, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The samples have no padding, so run them as auto-round runs its own data sets.

    auto-round would give the first layer's mask to all, but a hybrid's layers need two kinds.
    """
    return arguments, options | {"attention_mask": None}


def _load_with_tower(source: str) -> dict[str, Any]:
    """Load a multimodal model whole, for auto-round to calibrate as a text model.

    auto-round's multimodal route needs torchvision, and its text loader would drop the vision
    tower and flatten the config.
    """
    from auto_round.utils.model import _LLM_ONLY_MODEL_TYPES
    from transformers import AutoModelForImageTextToText, AutoTokenizer

    model = AutoModelForImageTextToText.from_pretrained(
        source, dtype="auto", trust_remote_code=False
    )
    _LLM_ONLY_MODEL_TYPES.add(model.config.model_type)  # auto-round has no option for this.
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    return {"model": model, "tokenizer": tokenizer}


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        words = f"{type(error).__name__}: {error}".split()
        print(f"\n{ERROR_MARK}{' '.join(words)}", flush=True)  # noqa: T201
        raise
